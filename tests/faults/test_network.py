import json
import resource
import socket
import time

import pytest
import zstandard

from kernelpkg.model.codec import sha256
from tests.support import server as faults
from tests.support.bundles import entries, noise, snapshot
from tests.support.program import eventually, kernelpkg, limit, python, report, start
from tests.support.server import ALWAYS

pytestmark = pytest.mark.usefixtures("listing")


@pytest.fixture
def blob(listing):
    return listing.blobs[0]


def download(*arguments, **options):
    return kernelpkg("download-kernels", "data==1.0", *arguments, **options)


def test_passing_faults_are_retried(server, blob):
    for where in ("index/", blob.sha256):
        server.inject(faults.status(503), where)
        server.inject(faults.reset, where)
    server.inject(faults.cut_halfway, "index/")
    download()
    assert (server.count("index/"), server.count(blob.sha256)) == (4, 3)


def test_retry_after_is_obeyed_within_bounds(server):
    times = []
    for fault in (faults.status(429, Retry_After=1), faults.honest):
        server.inject(lambda h, f=fault: (times.append(time.monotonic()), f(h)), "index/")
    download()
    assert times[1] - times[0] >= 1

    server.inject(faults.status(429, Retry_After=86400), times=ALWAYS)
    assert "HTTP 429" in kernelpkg("download-kernels", "other==1", code=1).stderr


@pytest.mark.parametrize(
    ("fault", "where", "said"),
    [
        (faults.status(403), "", "HTTP 403"),
        (faults.status(500), "", "HTTP 500"),
        (faults.reset, "blobs/", "cannot get blobs/"),
        (faults.stall, "", "no answer in time"),
        (faults.drip_headers, "", "no answer in time"),
        (faults.drip, "blobs/", "too slowly"),
        (faults.status(404), "blobs/", "HTTP 404 for blobs/"),
        (faults.wrong_bytes, "blobs/", "does not have its recorded hash"),
        (faults.endless, "blobs/", "does not have its recorded hash"),
        (faults.endless, "index/", "larger than the limit of 32 MiB"),
        (faults.login_page, "index/", "is an HTML page"),
        (faults.login_page, "blobs/", "does not have its recorded hash"),
    ],
)
def test_a_lasting_fault_is_named_and_the_next_registry_serves(
    server, registry, cache, fault, where, said
):
    server.inject(fault, where, ALWAYS)
    env = {"KERNELPKG_TIMEOUT": "0.5" if "time" in said or "slow" in said else None}
    stderr = download(env=env, code=1).stderr
    assert said in stderr
    assert server.url in stderr
    assert len(server.requests) <= 6
    assert not entries(cache)
    assert not list((cache / "tmp").glob("*"))

    assert said in download("--registry", server.url, "--registry", registry, env=env).stderr
    assert len(entries(cache)) == 1


def test_when_every_registry_fails_prewarm_builds(server, scale):
    server.inject(faults.status(503), times=ALWAYS)
    assert report("prewarm", scale)["modules"][0]["origin"] == "build"


def test_an_unreachable_registry_is_one_clear_message(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for url, said in {
            closed: "Connection refused",
            tmp_path / "typo": "no such folder",
            "ftp://127.0.0.1/x": "unknown kind of registry",
            "http://[::1": "URL is malformed",
        }.items():
            stderr = download("--registry", url, code=1).stderr
            assert said in stderr
            assert stderr.count("error:") == 1


def test_the_caller_does_not_wait_for_a_stalled_registry(server):
    server.inject(faults.stall)
    script = "import kernelpkg; m = kernelpkg.get('data==1.0'); print(m.state, m.wait(0.1))"
    assert python(script).stdout.split() == ["pending", "False"]
    eventually(lambda: server.requests)
    server.closing.set()
    eventually(lambda: kernelpkg("status", "data==1.0", code=None).returncode == 0)


def ranges(server, blob):
    return [r.headers.get("Range") for r in server.requests if blob.sha256 in r.path]


def test_a_dropped_connection_resumes_from_its_last_byte(server, blob):
    server.inject(faults.cut_halfway, blob.sha256, times=6)
    download()
    assert ranges(server, blob)[:2] == [None, f"bytes={(blob.size + 1) // 2}-"]
    assert len(set(ranges(server, blob))) == 7


def test_a_server_without_ranges_still_works(server, blob):
    server.inject(faults.cut_halfway, blob.sha256)
    server.inject(faults.ignore_range, blob.sha256)
    download()
    assert server.count(blob.sha256) == 2


@pytest.mark.parametrize("spoil", [False, True])
def test_a_killed_download_is_resumed_by_the_next(server, blob, cache, spoil):
    server.inject(faults.stall_halfway, blob.sha256)
    half = (blob.size + 1) // 2
    victim = start("-m", "kernelpkg", "download-kernels", "data==1.0")
    (partial,) = eventually(
        lambda: [p for p in cache.glob("downloads/*") if p.stat().st_size == half]
    )
    victim.kill()
    victim.communicate()
    if spoil:
        partial.write_bytes(bytes(half))
    download()
    assert ranges(server, blob) == [None, f"bytes={half}-", *[None] * spoil]
    assert not [*cache.glob("tmp/*"), *cache.glob("downloads/*")]


@pytest.mark.parametrize(
    "content", [bytes(50_000_000), noise(200_000) + b"!"], ids=["bomb", "tail"]
)
def test_unpacking_stops_at_the_declared_size(registry, cache, content):
    frame = zstandard.compress(content)
    path = registry / "blobs" / sha256(frame)[:2] / f"{sha256(frame)}.zst"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(frame)
    document = json.loads((registry / "index/data.json").read_text())
    document["index"]["bundles"][0]["blobs"][0] |= {"sha256": sha256(frame), "size": len(frame)}
    (registry / "index/data.json").write_text(json.dumps(document))

    cap = limit(resource.RLIMIT_FSIZE, 201_000)
    stderr = download("--registry", registry, code=1, preexec_fn=cap).stderr
    assert "recorded hash" in stderr or "more than the index declares" in stderr
    assert not entries(cache)
    assert not snapshot(cache / "tmp")
