"""A yank is never lost, and never reaches the fix."""

import shutil
import threading

import pytest

from tests.support.bundles import publish, write_module
from tests.support.program import edit, eventually, finish, kernelpkg, report, start


@pytest.fixture
def cached(registry, server, key, tmp_path):
    listing = publish(write_module(tmp_path / "data"), registry, "8.0", [key])
    kernelpkg("download-kernels", "data==1.0", "--arch", "8.6")
    return listing


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setenv("KERNELPKG_ARCH", "8.6")


@pytest.fixture
def yank(registry, key):
    def run(*more, at=registry, code=0):
        arguments = ("data==1.0", "--registry", at, "--key", key, "--reason", "bad", *more)
        return kernelpkg("yank", *arguments, code=code)

    return run


def test_a_fix_to_a_header_that_one_arch_reads_is_not_yanked(scale, registry):
    edit(
        scale / "scale.cu", "// y =", '#if __CUDA_ARCH__ >= 900\n#include "hopper.cuh"\n#endif\n//'
    )
    (scale / "hopper.cuh").write_text("// hangs")
    kernelpkg("build", scale, "--publish", registry)
    kernelpkg("yank", "scale==1.0.0", "--registry", registry, "--arch", "9.0", "--reason", "hangs")
    hopper = ("--registry", registry, "--arch", "9.0")
    assert "hangs" in kernelpkg("prewarm", scale, *hopper, code=1).stderr

    (scale / "hopper.cuh").write_text("// mended")
    kernelpkg("build", scale, "--label", "1.0.1", "--publish", registry)
    kernelpkg("download-kernels", "scale==1.0.1", *hopper)


def test_a_slow_reader_of_the_old_index_does_not_undo_it(cached, server, yank):
    release = threading.Event()

    def late(handler):
        old = handler.content()
        release.wait(60)
        handler.reply(*old)

    server.requests.clear()
    server.inject(late)
    slow = start("-m", "kernelpkg", "download-kernels", "data==1.0", env={"KERNELPKG_TIMEOUT": 90})
    eventually(lambda: server.requests)
    yank()
    kernelpkg("download-kernels", "data==1.0", code=1)
    release.set()
    finish(slow, code=None)
    assert "was yanked" in kernelpkg("status", "data==1.0", code=1).stderr


def test_it_holds_with_its_blobs_deleted_and_its_note_damaged(cached, registry, cache, yank):
    yank()
    shutil.rmtree(registry / "blobs")
    assert "was yanked" in kernelpkg("download-kernels", "data==1.0", "--dry-run", code=1).stderr
    assert "rejected: version 1.0 was yanked" in kernelpkg("explain", "data==1.0").stdout
    kernelpkg("download-kernels", "data==1.0", code=1)
    (note,) = cache.glob("seen/data/*")
    assert str(note) in kernelpkg("status", "data==1.0", code=1).stderr

    note.write_bytes(b"")
    assert "may be yanked" in kernelpkg("status", "data==1.0", code=1).stderr
    yank("--undo")
    kernelpkg("download-kernels", "data==1.0", code=None)
    kernelpkg("status", "data==1.0")


def test_lock_leaves_out_what_is_yanked_for_its_gpu(cached, yank, tmp_path):
    assert "--arch is empty" in yank("--arch", "", code=2).stderr
    yank("--arch", "8.6")
    lock = ("lock", "data==1.0", "-o", tmp_path / "lock")
    assert "is left out" in kernelpkg(*lock, "--arch", "8.6", code=1).stderr
    assert "also runs on sm_86" in kernelpkg(*lock).stderr
    assert kernelpkg(*lock, "--arch", "8.0").stderr == ""


def test_an_undo_reaches_a_plain_copy_and_a_mirrors_own_yank_stays(
    cached, registry, key, yank, tmp_path
):
    mirror = ("mirror", "--registry", registry, "--to", tmp_path / "copy")

    def yanks():
        return report("list", "--registry", tmp_path / "copy")["bundles"][0]["yanks"]

    yank()
    kernelpkg(*mirror)
    assert yanks()
    yank("--undo")
    assert "is dropped" in kernelpkg(*mirror).stderr
    assert not yanks()

    yank(at=tmp_path / "copy")
    for version in ("2", "3"):
        publish(
            write_module(tmp_path / version, version=version, files={version: b""}),
            registry,
            keys=[key],
        )
    assert "is kept" in kernelpkg(*mirror, "--key", key).stderr
    assert yanks()
