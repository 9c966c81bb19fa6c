"""Input past a stated limit is refused without being held in memory."""

import os
import resource

import pytest

from tests.support.bundles import entries, write_module
from tests.support.program import edit, kernelpkg, limit

TERABYTE = 1 << 40  # sparse


def refusal(*arguments, **env):
    cap = limit(resource.RLIMIT_DATA, 400 << 20)
    return kernelpkg(*arguments, env=env, code=1, preexec_fn=cap).stderr


@pytest.mark.parametrize(
    ("variable", "said"),
    [("KERNELPKG_CONFIG", "limit of 1 MiB"), ("KERNELPKG_LOCK", "limit of 8 MiB")],
)
def test_a_file_with_no_end(variable, said):
    assert said in refusal("status", **{variable: "/dev/zero"})


def test_a_manifest(scale):
    os.truncate(scale / "module.toml", TERABYTE)
    assert "limit of 1 MiB" in refusal("status", scale)


def test_an_index(listing, registry):
    os.truncate(registry / "index" / "data.json", TERABYTE)
    assert "limit of 32 MiB" in refusal("download-kernels", "data==1.0", "--registry", registry)


@pytest.mark.parametrize(("blob", "size"), [("record", 1 << 30), ("blobs", TERABYTE)])
def test_a_declared_size(listing, registry, server, blob, size):
    declared = (listing.record if blob == "record" else listing.blobs[0]).unpacked
    edit(registry / "index" / "data.json", f'"unpacked":{declared}', f'"unpacked":{size}')
    assert "limit of 64" in refusal("download-kernels", "data==1.0")
    assert not server.count("blobs/")


def test_a_cached_record(listing, server, cache):
    kernelpkg("download-kernels", "data==1.0")
    os.truncate(entries(cache)[0] / "bundle.json", TERABYTE)
    assert "damaged" in refusal("status", "data==1.0")


def test_a_cached_file(listing, server, cache):
    kernelpkg("download-kernels", "data==1.0")
    os.truncate(entries(cache)[0] / "a", TERABYTE)
    assert "damaged" in refusal("status", "data==1.0")


def test_files_that_pass_the_limit_together(tmp_path):
    module = write_module(tmp_path / "data", files={"a": b"", "b": b""})
    os.truncate(module / "files" / "a", 30 << 30)
    os.truncate(module / "files" / "b", 40 << 30)
    assert f"64 GiB; the largest is {module}/files/b" in refusal("build", module)


@pytest.mark.slow
def test_a_source_and_a_header(scale):
    kernelpkg("build", scale)
    os.truncate(scale / "include" / "factor.cuh", TERABYTE)
    assert "factor.cuh" in refusal("status", scale)
    os.truncate(scale / "scale.cu", TERABYTE)
    assert "64 GiB" in refusal("status", scale)


def test_an_output_that_cannot_be_written_is_refused_first(server, scale, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write" in refusal("lock", "data==1.0", "-o", tmp_path / "file" / "lock")
    assert not server.requests
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "blobs").touch()
    stderr = refusal("build", scale, "--publish", tmp_path / "out")
    assert stderr.startswith(f"error: cannot write to {tmp_path}/out/blobs")
