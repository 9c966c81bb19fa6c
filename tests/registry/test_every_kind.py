"""One suite for folders, HTTP, the Hub, S3 and OCI."""

import os
from typing import NamedTuple

import pytest

from tests.support import s3
from tests.support.bundles import noise, snapshot, write_module
from tests.support.hub import TOKEN
from tests.support.oci import serving_oci
from tests.support.program import finish, kernelpkg, python, report, start
from tests.support.server import serving


class Site(NamedTuple):
    write: str
    read: str


@pytest.fixture(params=["folder", "http", "hub", "s3", pytest.param("oci", marks=pytest.mark.slow)])
def site(request, registry):
    match request.param:
        case "folder":
            yield Site(registry, registry)
        case "http":
            with serving(registry) as server:
                yield Site(registry, server.url)
        case "hub":
            request.getfixturevalue("hub")
            yield Site(*["hf://org/kernels"] * 2)
        case "s3":
            yield Site(*[request.getfixturevalue("bucket")] * 2)
        case "oci":
            with serving_oci(registry) as host:
                yield Site(*[f"oci://{host}/team/kernels"] * 2)


def test_the_life_of_a_release(site, key, tmp_path):
    module = write_module(tmp_path / "data", name="team/data")
    kernelpkg("build", module, "--publish", site.write, "--key", key)

    (got,) = report("download-kernels", "team/data==1.0", "--registry", site.read)["modules"]
    assert (got["state"], got["origin"]) == ("ready", "registry")
    assert snapshot(module / "files").items() < snapshot(tmp_path / got["path"]).items()
    missing = kernelpkg("download-kernels", "other==1", "--registry", site.read, code=1)
    assert "not published there" in missing.stderr

    (module / "files" / "a.bin").write_bytes(b"patched")
    refused = kernelpkg("build", module, "--publish", site.write, "--key", key, code=1)
    assert "already published from other sources" in refused.stderr
    assert "1.0+patched" in refused.stderr

    kernelpkg("yank", "team/data==1.0", "--registry", site.write, "--reason", "slow", "--key", key)
    yanked = kernelpkg("download-kernels", "team/data==1.0", "--registry", site.read, code=1)
    assert "was yanked: slow" in yanked.stderr

    kernelpkg("mirror", "--registry", site.read, "--to", tmp_path / "copy")
    (row,) = report("list", "--registry", tmp_path / "copy")["bundles"]
    assert (row["digest"], row["yanks"]) == (got["digest"], ["version 1.0 was yanked: slow"])


def test_publishers_at_once_lose_nothing(site, key, tmp_path):
    script = """if True:
        import pathlib, sys
        from tests.support.bundles import publish
        registry, key, *modules = sys.argv[1:]
        for module in modules:
            publish(pathlib.Path(module), registry, keys=[key])
    """
    releases = {(name, f"{n}.{i}") for n in range(3) for i, name in enumerate(("a", "a", f"b{n}"))}
    folders = {
        version: write_module(tmp_path / version, name, version, {"f": version.encode()})
        for name, version in releases
    }
    publishers = [
        start("-c", script, site.write, key, *(folders[f"{n}.{i}"] for i in range(3)))
        for n in range(3)
    ]
    for publisher in publishers:
        finish(publisher)
    rows = report("list", "--registry", site.read)["bundles"]
    assert {(row["name"], *row["versions"]) for row in rows} == releases


def test_a_read_can_start_in_the_middle(site, tmp_path):
    (tmp_path / "blob").write_bytes(noise(5000))
    script = """
        import hashlib, pathlib, sys
        from kernelpkg.registry import open_registry
        from kernelpkg.settings import load_settings
        write, read = (open_registry(url, load_settings()).store for url in sys.argv[1:3])
        digest = hashlib.sha256((blob := pathlib.Path(sys.argv[3])).read_bytes()).hexdigest()
        write.put({(path := f"blobs/{digest[:2]}/{digest}.zst"): blob})
        print(b"".join(read.read(path, 4990)).hex())
    """
    assert python(script, *site, tmp_path / "blob").stdout.strip() == noise(5000)[4990:].hex()


def test_hub_revisions_tokens_and_offline(hub, key, tmp_path):
    url = "hf://datasets/org/kernels"
    kernelpkg("build", write_module(tmp_path / "m"), "--publish", f"{url}@nightly", "--key", key)

    def refusal(registry, **env):
        return kernelpkg(
            "download-kernels", "data==1.0", "--registry", registry, env=env, code=1
        ).stderr

    assert "not published there" in refusal(url)
    assert "RevisionNotFound" in refusal(f"{url}@typo")
    assert "HF_TOKEN" in refusal(f"{url}@nightly", HF_TOKEN=None)
    asked = len(hub.requests)
    assert "HF_HUB_OFFLINE" in refusal(f"{url}@nightly", HF_HUB_OFFLINE="1")
    assert len(hub.requests) == asked

    kernelpkg("download-kernels", "data==1.0", "--registry", f"{url}@nightly")
    assert hub.cdn.requests
    assert TOKEN not in repr(hub.cdn.requests)


def test_s3_names_a_wrong_bucket_or_secret(bucket):
    for url, env, code in (
        ("s3://no-such-bucket", {}, "NoSuchBucket"),
        (bucket, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
    ):
        assert code in kernelpkg("list", "--registry", url, env=env, code=1).stderr


@pytest.mark.slow
def test_a_public_bucket_needs_no_credentials(bucket, key, tmp_path):
    public, module = f"s3://{s3.PUBLIC_BUCKET}", write_module(tmp_path / "m")
    kernelpkg("build", module, "--publish", public, "--key", key)
    kept = ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_DISABLED", "AWS_CONFIG_FILE")
    kept += ("AWS_SHARED_CREDENTIALS_FILE",)
    env = {name: None for name in os.environ if name.startswith("AWS_") and name not in kept}

    kernelpkg("download-kernels", "data==1.0", "--registry", public, env=env)
    for refused in (("list", "--registry", bucket), ("build", module, "--publish", public)):
        assert "no AWS credentials were found" in kernelpkg(*refused, env=env, code=1).stderr


def test_http_is_read_only(server, tmp_path):
    refused = kernelpkg("build", write_module(tmp_path / "m"), "--publish", server.url, code=1)
    assert "read-only" in refused.stderr
