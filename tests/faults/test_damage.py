import os
import shutil

import pytest

import kernelpkg
from kernelpkg.model.codec import sha256
from tests.support.bundles import entries, flip_bit, noise, publish, snapshot, write_module
from tests.support.mounts import KERNELPKG, with_own_mounts
from tests.support.program import kernelpkg as run
from tests.support.program import report

HARMS = {
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "flipped": flip_bit,
    "deleted": os.unlink,
}


@pytest.fixture
def entry(listing, server, cache):
    run("download-kernels", "data==1.0")
    return entries(cache)[0]


@pytest.mark.parametrize("file", ["a", "bundle.json"])
@pytest.mark.parametrize("harm", HARMS)
def test_a_damaged_file_is_never_loaded_and_is_fetched_again(entry, harm, file):
    whole = snapshot(entry)
    HARMS[harm](entry / file)
    assert file in run("verify", code=1).stderr

    module = kernelpkg.get("data==1.0")
    assert "damaged" in module.reason
    assert module.wait(60)
    assert snapshot(module.path) == whole


def test_a_damaged_build_is_built_again(scale):
    run("prewarm", scale)
    (cubin,) = kernelpkg.get(scale).path.glob("*.cubin")
    whole = cubin.read_bytes()
    flip_bit(cubin, 500)
    assert "damaged" in run("status", scale, code=1).stderr
    run("prewarm", scale)
    assert cubin.read_bytes() == whole


def test_a_damaged_read_only_layer_is_passed_over_and_left_alone(
    entry, cache, tmp_path, monkeypatch
):
    flip_bit(entry / "a")
    baked = shutil.move(cache, tmp_path / "baked")
    before = snapshot(baked)
    monkeypatch.setenv("KERNELPKG_PATH", str(baked))
    run("download-kernels", "data==1.0")
    assert kernelpkg.get("data==1.0").path.is_relative_to(cache)
    run("verify", "--remove", code=1)
    assert snapshot(baked) == before


def test_verify_removes_on_request(entry, cache):
    flip_bit(entry / "a")
    assert report("verify", "--remove")["bundles"][0]["state"] == "removed"
    assert not entries(cache)


def test_an_entry_of_a_later_format_is_skipped_with_a_reason(entry, tmp_path):
    record = b'{"format":2}'
    later = entry.rename(entry.with_name(sha256(record)))
    (later / "bundle.json").write_bytes(record)
    assert "has format 2" in run("status", tmp_path / "data", code=1).stderr
    run("download-kernels", tmp_path / "data")
    assert {row["state"] for row in report("verify")["bundles"]} == {"whole", "skipped"}


@pytest.mark.parametrize("content", [noise(3_000_000), bytes(3_000_000)], ids=["blob", "unpacked"])
def test_a_full_disk_is_a_clear_error_and_harms_nothing(
    listing, server, registry, tmp_path, content
):
    publish(write_module(tmp_path / "big", "big", files={"big": content}), registry)
    script = f"""
        mount -t tmpfs -o size=1m none /mnt
        {KERNELPKG} download-kernels data==1.0 >&2
        if {KERNELPKG} download-kernels big==1.0 >&2; then exit 9; fi
        {KERNELPKG} status data==1.0 >&2
        find /mnt/tmp /mnt/downloads -mindepth 1
    """
    result = with_own_mounts(script, {"KERNELPKG_CACHE": "/mnt"})
    assert "no space is left for /mnt" in result.stderr
    assert result.stdout == ""
