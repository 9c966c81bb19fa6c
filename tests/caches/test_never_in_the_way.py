"""Whatever the registry, the disks or stderr do, a command that works alone works under `run`."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.caches.kit import GEMM, OTHER_GEMM, run, tool
from tests.support import server as faults
from tests.support.bundles import noise, publish, snapshot, write_module
from tests.support.mounts import KERNELPKG, with_own_mounts
from tests.support.program import finish, kernelpkg, start

CUBIN, OTHER_CUBIN = GEMM.partition(":")[2], OTHER_GEMM.partition(":")[2]
PINNED = "caches/deepgemm==1.0"


def recording(files=None):
    files = files or {CUBIN: b"recorded"}
    return write_module("recorded/deepgemm", "caches/deepgemm", files=files)


def kernels(count, size):
    return {f"cache/k{n}/kernel.cubin": noise(size, str(n)) for n in range(count)}


@pytest.fixture
def published(registry, server, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    publish(recording({CUBIN: b"recorded", OTHER_CUBIN: b"other"}), registry)


def test_a_cached_bundle_needs_no_request(published, server):
    kernelpkg("download-kernels", PINNED)
    server.requests.clear()
    assert kernelpkg("run", PINNED, *tool(GEMM)).stdout == "recorded\n"
    assert not server.requests


def test_a_recording_on_disk_needs_no_request_and_no_copy_in_the_cache(server, cache):
    recording()
    assert kernelpkg("run", "recorded", *tool(GEMM)).stdout == "recorded\n"
    assert not server.requests and not (cache / "bundles").exists()


def test_all_downloads_share_one_deadline(published, server):
    server.inject(faults.stall, times=faults.ALWAYS)
    modules = PINNED, "caches/triton==1", "caches/tilelang==1"
    env = {"KERNELPKG_START_TIMEOUT": 0.3, "KERNELPKG_TIMEOUT": 3600}
    report, printed = run(*modules, *tool(GEMM), env=env)
    assert "made now" in printed
    assert ["KERNELPKG_START_TIMEOUT" in why for why in report["unused"].values()] == [True] * 3


def test_a_damaged_bundle_is_not_seeded_and_is_downloaded_again(published, cache):
    kernelpkg("download-kernels", PINNED)
    (copy,) = cache.glob(f"bundles/**/{OTHER_CUBIN}")
    copy.chmod(0o644)
    copy.write_text("wrong")
    offline = {"KERNELPKG_OFFLINE": 1}
    assert "caches/deepgemm" in run(PINNED, "--", "true", env=offline)[0]["unused"]
    assert not snapshot(Path("home"))
    assert kernelpkg("run", PINNED, *tool(OTHER_GEMM)).stdout == "other\n"


def test_one_damaged_manifest_spoils_no_other():
    recording()
    (write_module("recorded/triton", "caches/triton") / "module.toml").write_text('name = "cach')
    report, printed = run("recorded", *tool(GEMM))
    assert "recorded\n" in printed
    assert list(report["unused"]) == ["recorded/triton/module.toml"]


@pytest.mark.parametrize("variable", ["KERNELPKG_LOCK", "KERNELPKG_CONFIG"])
def test_a_damaged_file_of_settings_makes_a_cold_start(variable):
    Path("damaged").write_bytes(b"\0" * 100)
    report, _ = run("--", "sh", "-c", "exit 7", env={variable: "damaged"}, code=7)
    assert not report["warm"]


@pytest.mark.parametrize("stderr", ["2>/dev/full", "2>&-", "2>&- <&-"])
def test_a_lost_stderr_changes_nothing(stderr):
    line = f"{KERNELPKG} run {PINNED} -- sh -c 'echo result; exit 7' {stderr}"
    shell = start("-c", "import os, sys; os.execlp('sh', 'sh', '-c', sys.argv[1])", line)
    assert finish(shell, 7).stdout == "result\n"


@pytest.mark.parametrize("limit", ["size=1m", "nr_inodes=70"])
def test_a_disk_that_is_too_small_for_the_cache_is_left_to_the_command(limit):
    recording(kernels(40, 50_000))
    needs = "head -c 900000 /dev/zero > home/own && cd home && touch $(seq 30)"
    script = f"mount -t tmpfs -o {limit} none home; {KERNELPKG} run recorded -- sh -c '{needs}'"
    assert "starting without caches/deepgemm: no space" in with_own_mounts(script).stderr


def test_with_nowhere_to_write_the_command_starts_cold_and_is_not_called_warm():
    recording()
    script = f"""
        for folder in "$PWD" /tmp /var/tmp; do
            mount --rbind "$folder" "$folder" && mount -o remount,bind,ro "$folder"
        done
        cd "$PWD" && {KERNELPKG} run recorded -- sh -c 'echo started; exit 7'"""
    result = with_own_mounts(script, code=7)
    assert result.stdout == "started\n"
    assert "could not be observed" in result.stderr


def test_the_next_start_removes_what_a_killed_one_left_and_spares_a_live_one():
    recording()

    def serve():
        command = "sh", "-c", "echo up; exec sleep 600"
        process = start("-m", "kernelpkg", "run", "recorded", "--", *command)
        assert process.stdout.readline() == "up\n"
        return process

    live = serve()
    try:
        in_use = os.listdir("tmpdir")
        (killed := serve()).kill()
        finish(killed, -signal.SIGKILL)
        assert os.listdir("tmpdir") != in_use
        kernelpkg("run", "--", "true")
        assert os.listdir("tmpdir") == in_use
    finally:
        live.kill()


def test_a_command_that_empties_the_temporary_folder_keeps_its_status():
    report, _ = run("--", "sh", "-c", 'rm -r "$KERNELPKG_JOURNAL"')
    assert report["ok"] and not report["warm"]


def test_many_files_are_seeded_as_writable_copies():
    files = kernels(1100, 10)
    source = recording(files)
    script = 'import os; open(os.environ["DG_JIT_CACHE_DIR"] + "/cache/k7/kernel.cubin", "w")'
    env = {"DG_JIT_CACHE_DIR": "own"}
    kernelpkg("run", "recorded", "--", sys.executable, "-c", script, env=env)
    assert snapshot(Path("own")) == files | {"cache/k7/kernel.cubin": b""}
    assert snapshot(source / "files") == files


def test_record_refuses_a_folder_that_cannot_be_written_before_the_command_starts():
    script = f"mkdir out; mount -t tmpfs -o ro none out; {KERNELPKG} record -o out -- touch ran"
    assert "Read-only file system" in with_own_mounts(script, code=1).stderr
    assert not Path("ran").exists()
