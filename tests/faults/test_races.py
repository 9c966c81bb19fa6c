import signal
import subprocess

import pytest

from kernelpkg.cache import scratch
from kernelpkg.cache.install import damage_of
from kernelpkg.cache.layers import Cache
from kernelpkg.settings import load_settings
from tests.support import flock
from tests.support import server as faults
from tests.support.bundles import entries, publish, write_module
from tests.support.program import eventually, finish, kernelpkg, report, start

DOWNLOAD = ("-m", "kernelpkg", "download-kernels", "data==1.0")
GET = "import kernelpkg, sys; m = kernelpkg.get(sys.argv[1]); m.wait(300); print(m.path)"


def test_sixteen_callers_and_four_commands_download_once(listing, server, cache):
    callers = [start("-c", GET, "data==1.0") for _ in range(16)]
    commands = [start(*DOWNLOAD) for _ in range(4)]
    assert {finish(caller).stdout.strip() for caller in callers} == set(map(str, entries(cache)))
    for command in commands:
        finish(command)
    assert server.count(listing.blobs[0].sha256) == 1


def test_waiters_name_a_stopped_holder_and_one_takes_over(listing, server):
    blob = listing.blobs[0].sha256
    server.inject(faults.stall_halfway, blob)
    holder = start(*DOWNLOAD)
    try:
        eventually(lambda: server.count(blob))
        holder.send_signal(signal.SIGSTOP)
        waiters = [start(*DOWNLOAD, env={"KERNELPKG_TIMEOUT": "3"}) for _ in range(3)]
        said = "".join(finish(waiter).stderr for waiter in waiters)
        assert f"process {holder.pid} on " in said
        assert "was downloading data, and has been silent for 3 s (KERNELPKG_TIMEOUT)" in said
        assert server.count(blob) == 2
        server.closing.set()
    finally:
        holder.send_signal(signal.SIGCONT)
    finish(holder)
    assert [row["state"] for row in report("verify")["bundles"]] == ["whole"]


@pytest.mark.parametrize("kind", flock.KINDS)
def test_useless_locks_cost_one_warning(listing, server, registry, tmp_path, kind):
    publish(write_module(tmp_path / "other", "other"), registry)
    env = flock.useless_flock(tmp_path, kind)
    commands = [start(*DOWNLOAD, "other==1.0", env=env) for _ in range(4)]
    assert max(finish(command).stderr.count("flock does not work") for command in commands) == 1
    assert [row["state"] for row in report("verify")["bundles"]] == ["whole"] * 2


def test_a_downloader_killed_at_any_step_leaves_no_half_entry(listing, server, cache):
    """Each run dies just before one more of its changes to the file system than the last."""
    script = """if True:
        import os, sys
        from kernelpkg.cli import main
        left = int(sys.argv.pop(1))
        def audit(event, arguments):
            global left
            is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if is_write or event in ("os.rename", "os.remove"):
                if (left := left - 1) < 0:
                    os.kill(os.getpid(), 9)
        sys.addaudithook(audit)
        main()
    """
    for step in range(100):
        env = {"KERNELPKG_CACHE": cache / str(step)}
        run = finish(start("-c", script, step, *DOWNLOAD[2:], env=env), code=None)
        assert [damage_of(entry) for entry in entries(cache / str(step))] in ([], [None])
        if run.returncode == 0:
            break
        kernelpkg(*DOWNLOAD[2:], env=env)
        assert len(entries(cache / str(step))) == 1
    assert 5 < step < 99


def test_a_publisher_that_stopped_inside_its_lock_is_passed(
    listing, registry, tmp_path, monkeypatch
):
    (registry / "index" / ".data.json.lock").mkdir()
    (registry / "index" / ".data.json.lock" / "draft").write_text("never committed")
    monkeypatch.setenv("KERNELPKG_TIMEOUT", "0.2")
    publish(write_module(tmp_path / "next", version="2.0"), registry)
    assert len(report("list", "--registry", registry)["bundles"]) == 2
    assert [path.name for path in (registry / "index").iterdir()] == ["data.json"]


def test_gc_and_repair_spare_a_process_that_has_a_file_mapped(listing, server, cache):
    kernelpkg(*DOWNLOAD[2:])
    script = """if True:
        import kernelpkg, mmap
        with (kernelpkg.get("data==1.0").path / "a").open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        before = mapped[:]
        print(flush=True), input()
        assert mapped[:] == before
    """
    server_process = start("-c", script, stdin=subprocess.PIPE)
    server_process.stdout.readline()
    (entries(cache)[0] / "bundle.json").write_text("damaged")
    kernelpkg(*DOWNLOAD[2:])
    kernelpkg("gc", "--max-size", "0")
    assert not entries(cache)
    print(file=server_process.stdin, flush=True)
    finish(server_process)


def test_a_build_that_has_run_for_days_keeps_its_folder(cache, monkeypatch):
    with scratch.scratch(Cache(load_settings())) as folder:
        (elsewhere := cache / "tmp" / f"{'0' * 12}-1-{'0' * 16}").mkdir()
        scratch.sweep(cache)
        assert elsewhere.exists()
        monkeypatch.setattr(scratch, "_DAY", -1)
        scratch.sweep(cache)
        assert folder.exists() and not elsewhere.exists()
