"""Tokens, passwords and proxies over HTTP."""

import base64

import pytest

from tests.support import server as faults
from tests.support.bundles import publish, snapshot, write_module
from tests.support.program import kernelpkg
from tests.support.s3 import pointing_at
from tests.support.server import ALWAYS, serving

SECRET = "s3cret"


@pytest.fixture(autouse=True)
def published(registry, key, tmp_path):
    publish(write_module(tmp_path / "data"), registry, keys=[key])


def test_a_token_goes_to_its_own_host_alone(server, registry):
    with serving(registry) as cdn, serving(registry / "empty") as other:
        server.inject(lambda h: h.reply(302, Location=cdn.url + h.path), "blobs/", ALWAYS)
        env = {"KERNELPKG_TOKENS": f"{server.host}={SECRET}=="}
        registries = ("--registry", other.url, "--registry", server.url)
        kernelpkg("download-kernels", "data==1.0", *registries, env=env)
    assert {r.headers["Authorization"] for r in server.requests} == {f"Bearer {SECRET}=="}
    assert cdn.requests
    assert other.requests
    assert SECRET not in repr(cdn.requests + other.requests)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (f"http://me:{SECRET}@{{}}", base64.b64encode(f"me:{SECRET}".encode()).decode()),
        (f"http://{SECRET}@{{}}/", f"Bearer {SECRET}"),
        (f"http://{{}}?sig={SECRET}", f"data.json?sig={SECRET}"),
    ],
)
def test_a_credential_in_a_url_is_used_and_never_written(
    server, template, expected, tmp_path, cache
):
    env = {"KERNELPKG_REGISTRY": template.format(server.host)}
    runs = [
        kernelpkg("lock", "data==1.0", "-o", tmp_path / "lock", env=env),
        kernelpkg("download-kernels", "data==1.0", "--json", env=env),
    ]
    assert expected in repr(server.requests[0])
    server.inject(faults.reset, times=ALWAYS)
    runs.append(kernelpkg("download-kernels", "other==1.0", env=env, code=1))
    written = [(tmp_path / "lock").read_text(), snapshot(cache)]
    assert SECRET not in repr([written, *((run.stdout, run.stderr) for run in runs)])


def test_a_refusal_says_where_the_token_goes(server):
    server.inject(faults.status(401), times=ALWAYS)
    stderr = kernelpkg("download-kernels", "data==1.0", code=1).stderr
    assert f"KERNELPKG_TOKENS={server.host}=TOKEN" in stderr


def test_a_proxy_is_used(server, registry):
    with serving(registry) as proxy:
        kernelpkg("download-kernels", "data==1.0", env={"HTTP_PROXY": proxy.url})
    assert proxy.requests[0].path == f"{server.url}/index/data.json"
    assert not server.requests


def test_offline_opens_no_socket_and_still_reads_folders(server, registry):
    env = {"KERNELPKG_OFFLINE": "1"}
    assert "KERNELPKG_OFFLINE" in kernelpkg("download-kernels", "data==1.0", env=env, code=1).stderr
    kernelpkg("download-kernels", "data==1.0", "--registry", f"{server.url},{registry}", env=env)
    assert not server.requests


@pytest.mark.parametrize(
    "line",
    [
        f'tokens = {{ host = "{SECRET}" }}',
        f"tokens = host={SECRET}",
        f'registry = "http://me:{SECRET}?x@HOST/r"',
        f'registry = "http://me:{SECRET}/x@HOST/r"',
        f'registry = "http://me:{SECRET},{SECRET}@HOST/r"',
        f'registry = "http://HOST/r?scope=a,b&sig={SECRET}"',
    ],
)
def test_a_mistyped_credential_is_not_echoed(server, tmp_path, line):
    (tmp_path / "settings").write_text(line.replace("HOST", server.host))
    env = {"KERNELPKG_CONFIG": tmp_path / "settings", "KERNELPKG_REGISTRY": None}
    assert SECRET not in kernelpkg("download-kernels", "data==1.0", env=env, code=1).stderr


def test_netrc_never_replaces_a_configured_token(server, tmp_path):
    (tmp_path / "netrc").write_text("default login other password other\n")
    server.inject(lambda h: h.reply(302, Location=f"{h.path}?moved"), "index/")
    env = {"NETRC": tmp_path / "netrc", "KERNELPKG_TOKENS": f" {server.url}/ = {SECRET}"}
    kernelpkg("download-kernels", "data==1.0", env=env)
    assert {r.headers["Authorization"] for r in server.requests} == {f"Bearer {SECRET}"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "middle"),
    [
        *(("http://", middle) for middle in [*"/?#@, [\n", "==", "://"]),
        *(
            (start, middle)
            for start in ("http:/", "", "htp://", "s3://", "hf://", "oci://")
            for middle in "/,\n"
        ),
    ],
)
def test_no_part_of_a_password_is_shown_or_becomes_a_path(server, hub, tmp_path, start, middle):
    # The user is loopback too, in case it is taken for the host.
    url = f"{start}127.0.0.1:{SECRET}{middle}{SECRET}@{server.host}/r"
    server.inject(faults.status(401), times=ALWAYS)
    commands = [
        ("download-kernels", "data==1.0", "--registry", url, "--json", "-v"),
        ("build", tmp_path / "data", "--publish", url),
    ]
    if start == "http://":
        commands += [("download-kernels", url), ("list", url), ("doctor", "--registry", url)]
    for command in commands:
        result = kernelpkg(*command, cwd=tmp_path, env=pointing_at(server.url), code=None)
        assert result.returncode
        assert SECRET not in result.stdout + result.stderr
    assert SECRET not in repr(list(tmp_path.rglob("*")))
