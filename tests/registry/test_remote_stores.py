"""The web, the Hub and S3 retry, trust CAs and use proxies alike."""

import time
from typing import NamedTuple

import pytest

from kernelpkg.registry.failures import refusal
from kernelpkg.registry.store import RetryableError
from tests.support import s3
from tests.support import server as faults
from tests.support.bundles import publish, write_module
from tests.support.hub import serving_hub
from tests.support.program import kernelpkg
from tests.support.server import ALWAYS, Handler, Server, private_tls, serving

CAS = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE")


class Remote(NamedTuple):
    url: str
    server: Server

    def download(self, **options):
        return kernelpkg("download-kernels", "data==1.0", "--registry", self.url, **options)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose CA only the system trusts."""
    for name in CAS:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    return private_tls(tmp_path / "ca.pem")


@pytest.fixture(params=["https", *(pytest.param(k, marks=pytest.mark.slow) for k in ("hf", "s3"))])
def remote(request, tls, tmp_path, monkeypatch):
    """One folder of files over TLS, read by each kind of store."""
    url, path = {
        "https": ("https://{}", ""),
        "hf": ("hf://org/kernels", "org/kernels/resolve/main"),
        "s3": ("s3://bucket", "bucket"),
    }[request.param]
    publish(write_module(tmp_path / "data"), tmp_path / "www" / path)
    with serving(tmp_path / "www", tls=tls) as server:
        for name, value in {"HF_ENDPOINT": server.url, **s3.pointing_at(server.url)}.items():
            monkeypatch.setenv(name, value)
        yield Remote(url.format(server.host), server)


def test_passing_faults_are_retried(remote):
    remote.server.handshakes_to_drop = 1
    for where in ("index/", "blobs/"):
        remote.server.inject(faults.status(403), where)
    remote.server.inject(faults.status(502), "blobs/")
    remote.download()
    assert (remote.server.count("index/"), remote.server.count("blobs/")) == (2, 4)


def test_a_spent_quota_is_waited_for(remote):
    times = []
    for fault in (faults.status(429, RateLimit='"resolvers";r=0;t=1'), faults.honest):
        remote.server.inject(lambda h, f=fault: (times.append(time.monotonic()), f(h)), "index/")
    remote.download()
    assert times[1] - times[0] >= 1


def test_a_private_ca(remote, tmp_path):
    env = {"SSL_CERT_FILE": None}
    assert "KERNELPKG_CA_BUNDLE" in remote.download(env=env, code=1).stderr
    remote.download(env=env | {"KERNELPKG_CA_BUNDLE": tmp_path / "ca.pem"})


@pytest.mark.parametrize(
    ("proxy", "said"),
    [
        ("socks5://me:s3cret@{}", "SOCKS"),
        pytest.param("http://me:s3cret@{}", "proxy", marks=pytest.mark.slow),
        pytest.param("http://127.0.0.1:s3cret/s3cret@{}", "proxy", marks=pytest.mark.slow),
    ],
)
def test_a_proxy_that_fails_is_named_without_its_password(remote, tmp_path, proxy, said):
    with serving(tmp_path) as no_proxy:
        env = {"HTTPS_PROXY": proxy.format(no_proxy.host), "KERNELPKG_TIMEOUT": "1"}
        stderr = remote.download(env=env, code=1).stderr
    assert said in stderr.partition("hint:")[0]
    assert "s3cret" not in stderr


@pytest.mark.parametrize(
    ("status", "headers", "wait"),
    [
        (429, {"ratelimit": '"api";r=5;t=200, "resolvers";r=0;t=7'}, 7),
        (429, {"Retry-After": "3", "RateLimit": '"api";r=0;t=9'}, 3),
        (503, {"RateLimit": '"api";r=499;t=200'}, 0),
        (429, {"Retry-After": "soon", "RateLimit": "r=;t"}, 0),
        (401, {"RateLimit": '"api";r=499;t=200'}, None),
        (501, {}, None),
    ],
)
def test_what_a_refusal_asks_for(status, headers, wait):
    error = refusal(status, headers, "refused", "log in")
    assert (error.retry_after if isinstance(error, RetryableError) else None) == wait


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "KERNELPKG_CA_BUNDLE"])
def test_publishing_to_the_hub_has_the_same_policy(tls, tmp_path, variable):
    (tmp_path / "netrc").write_text("default login other password other\n")
    with serving_hub(tmp_path, tls) as hub:
        hub.handshakes_to_drop = 1
        hub.inject(faults.status(403), "/commit/")
        hub.inject(faults.status(429, RateLimit='"api";r=0;t=1'), "/commit/")
        env = hub.environment | {"SSL_CERT_FILE": None, "NETRC": tmp_path / "netrc"}
        env[variable] = tmp_path / "ca.pem"
        kernelpkg("build", write_module(tmp_path / "m"), "--publish", "hf://org/k", env=env)
    assert "index/data.json" in hub.repos["org/k"]["main"]


class Bucket(Handler):
    """Takes only uploads that state their length and have no trailer, as many S3 stores do."""

    def do_PUT(self):
        if "Content-Length" not in self.headers or "X-Amz-Trailer" in self.headers:
            return self.reply(411, Connection="close")
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if (fault := self.server.fault_for(f"PUT {self.path}")) is not faults.honest:
            return fault(self)
        (file := self.server.root / self.path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(body)
        return self.reply(200)

    def do_HEAD(self):
        self.reply(self.content()[0], ETag='"any"')


@pytest.mark.slow
def test_publishing_to_a_plain_s3_store(tls, tmp_path, scale):
    with serving(tmp_path, handler=Bucket, tls=tls) as store:
        env = s3.pointing_at(store.url)
        slow = b"<Error><Code>RequestTimeout</Code></Error>"
        store.inject(lambda h: h.reply(400, slow), "PUT /bucket/index/")
        kernelpkg("build", write_module(tmp_path / "m"), "--publish", "s3://bucket", env=env)
        kernelpkg("download-kernels", "data==1.0", "--registry", tmp_path / "bucket")

        store.inject(faults.status(403), "PUT ", ALWAYS)
        refused = kernelpkg("build", scale, "--publish", "s3://bucket", env=env, code=1)
    assert "403" in refused.stderr
    assert "scale" not in refused.stdout + refused.stderr  # nothing was compiled
