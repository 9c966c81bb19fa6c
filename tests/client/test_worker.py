"""The background worker: who shares one, and what happens when it cannot start or go on."""

import os
import signal
import subprocess
import sys
import threading

import pytest

import kernelpkg
from kernelpkg.cache import scratch
from kernelpkg.runtime import spawn
from kernelpkg.runtime.queue import Queue, remove_abandoned
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources
from kernelpkg.sources.snapshot import copy_own_inputs
from tests.support import server as faults
from tests.support.bundles import entries, publish, snapshot, write_module
from tests.support.processes import mentioning
from tests.support.program import edit, eventually, finish, python, report, start


@pytest.fixture
def published(tmp_path, registry, server, monkeypatch):
    """Publish a small module under each name given, and return what to ask for."""
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")

    def published(*names):
        for name in names:
            publish(write_module(tmp_path / name, name), registry)
        return [f"{name}==1.0" for name in names]

    return published


@pytest.fixture
def generated(scale):
    edit(scale / "module.toml", "sources =", "generated = true\nsources =")
    return scale


def context():
    return spawn.Context.of_caller(load_settings())


def test_many_misses_share_one_worker_and_a_few_connections(published, server, cache, monkeypatch):
    stalled, *others = published(*(f"m{n}" for n in range(24)))
    ports = set()

    def noting(handler):
        ports.add(handler.client_address[1])
        faults.honest(handler)

    server.inject(faults.stall, "index/m0.json")
    server.inject(noting, times=faults.ALWAYS)
    slow, modules = kernelpkg.get(stalled), []
    for rank, name in enumerate(others):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        modules.append(kernelpkg.get(name))
    assert all(module.wait(60) for module in modules)
    assert (slow.state, len(mentioning(cache))) == ("pending", 1)
    assert len(ports) <= 8

    server.closing.set()
    assert slow.wait(60)
    eventually(lambda: not mentioning(cache))
    assert not [*cache.glob("jobs/*"), *cache.glob("tmp/*")]


@pytest.mark.parametrize(
    "name", ["KERNELPKG_REGISTRY", "KERNELPKG_TOKENS", "CXX", "CUDA_HOME", "AWS_PROFILE", "OTHER"]
)
def test_callers_that_differ_in_a_variable_do_not_share_a_worker(name, monkeypatch):
    before = context().digest
    monkeypatch.setenv(name, "a=b")
    assert context().digest != before


def test_ranks_share_a_worker_that_gets_no_variable_of_theirs(monkeypatch):
    before = context()
    for name in ("RANK", "CUDA_VISIBLE_DEVICES", "SLURM_PROCID", "KERNELPKG_JOURNAL"):
        monkeypatch.setenv(name, "3")
    monkeypatch.setenv("KERNELPKG_ARCH", "8.0")
    assert context() == before
    monkeypatch.setattr(sys, "path", ["/elsewhere", *sys.path])
    assert context().digest != before.digest


def test_machines_that_share_a_cache_do_not_share_a_worker(monkeypatch):
    before = context().digest
    monkeypatch.setattr(spawn, "process_id", lambda: f"{'0' * 12}-1")
    assert context().digest != before


def test_a_live_worker_lends_neither_its_trust_nor_an_old_index(published, server, monkeypatch):
    stalled, unsigned = published("stalled", "data")
    server.inject(faults.stall, "index/stalled")
    kernelpkg.get(stalled)
    with pytest.raises(kernelpkg.KernelpkgError, match="not published there"):
        kernelpkg.get("late==1.0").wait(60)
    assert kernelpkg.get(*published("late")).wait(60)

    monkeypatch.delenv("KERNELPKG_ALLOW_UNSIGNED")
    with pytest.raises(kernelpkg.KernelpkgError, match="KERNELPKG_ALLOW_UNSIGNED"):
        kernelpkg.get(unsigned).wait(60)


def test_a_request_that_comes_as_the_worker_leaves_keeps_it(tmp_path):
    queue = Queue(tmp_path / "cache" / "jobs" / "queue")
    (queue.folder / ("1" * 32)).mkdir(parents=True)
    claim = queue.claim_after(queue.latest_claim())
    assert not queue.close(claim) and queue.is_owned_by(claim)
    queue.finish("1" * 32, None)
    assert queue.close(claim) and not queue.folder.exists()


def test_requests_are_served_oldest_first(tmp_path):
    names = [digit * 32 for digit in "b1c"]
    for added, name in enumerate(names):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (added, added))
    assert Queue(tmp_path).in_order(Queue(tmp_path).requests()) == names


def test_the_queue_of_another_machine_is_removed_after_a_day(cache, monkeypatch):
    (theirs := cache / "jobs" / ("a" * 32)).mkdir(parents=True)
    (theirs / "1.claim").write_text(f"{'0' * 12}-1 elsewhere")
    (not_ours := cache / "jobs" / ("b" * 32)).mkdir()
    (not_ours / "notes").write_text("")
    (cache / "jobs" / ("c" * 32) / ("1" * 32)).mkdir(parents=True)  # its caller was killed
    remove_abandoned(cache)
    assert theirs.exists()
    monkeypatch.setattr(scratch, "_DAY", -1)
    remove_abandoned(cache)
    assert list((cache / "jobs").iterdir()) == [not_ours]


@pytest.mark.slow
def test_another_takes_over_from_a_stopped_worker(published, server, cache, monkeypatch):
    monkeypatch.setenv("KERNELPKG_TIMEOUT", "2")
    server.inject(faults.stall)
    module = kernelpkg.get(*published("data"))
    eventually(lambda: server.requests)
    (stopped,) = mentioning(cache)
    os.kill(stopped, signal.SIGSTOP)
    try:
        assert module.wait(60)
    finally:
        os.kill(stopped, signal.SIGCONT)
    eventually(lambda: not mentioning(cache) and not list(cache.glob("jobs/*")))


@pytest.mark.slow
def test_a_request_under_which_workers_keep_dying_fails_alone(published, server, cache):
    fatal, other = published("fatal", "other")

    def kill(_handler):
        os.kill(*mentioning(cache), signal.SIGKILL)

    server.inject(kill, "index/fatal", faults.ALWAYS)
    with pytest.raises(kernelpkg.KernelpkgError, match="3 background workers died"):
        kernelpkg.get(fatal).wait(60)
    assert kernelpkg.get(other).wait(60)


@pytest.mark.slow
def test_a_killed_worker_leaves_nothing_after_the_next(published, server, cache, monkeypatch):
    first, second = published("first", "second")
    server.inject(faults.stall)
    kernelpkg.get(first)
    eventually(lambda: server.requests)
    os.kill(*mentioning(cache), signal.SIGKILL)
    monkeypatch.setenv("ANOTHER", "context")
    assert kernelpkg.get(second).wait(60)
    eventually(lambda: not mentioning(cache))
    assert not [*cache.glob("jobs/*"), *cache.glob("tmp/*")]


@pytest.mark.slow
def test_a_failure_is_kept_for_a_caller_that_lives_and_no_longer(published, cache):
    (data,) = published("data")
    script = "import kernelpkg; m = kernelpkg.get('absent==1'); input(); print(m.reason)"
    caller = start("-c", script, stdin=subprocess.PIPE)
    eventually(lambda: list(cache.glob("jobs/*/*.ended")))
    report("prewarm", data)
    assert "not published there" in caller.communicate("\n")[0]
    report("prewarm", data)
    assert not list(cache.glob("jobs/*"))


def test_a_worker_that_cannot_start_is_tried_five_times(tmp_path, cache, monkeypatch):
    broken = tmp_path / "python"
    broken.write_text('#!/bin/sh\necho >> "$0.runs"; echo no module named encodings; exit 1\n')
    broken.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(broken))
    with pytest.raises(kernelpkg.KernelpkgError, match=r"5 background jobs .*named encodings"):
        kernelpkg.get("data==1.0").wait(60)
    assert (tmp_path / "python.runs").read_text() == "\n" * 5
    assert len(list(cache.glob("jobs/*/*.log"))) == 2


@pytest.mark.parametrize("executable", ["", None, "/usr/bin/env", "/gone/python3"])
def test_an_embedded_python_finds_its_interpreter(executable, monkeypatch):
    real = os.path.realpath(sys.executable)
    monkeypatch.setattr(sys, "executable", executable)
    assert os.path.realpath(context().python) == real


def test_a_long_sys_path_and_a_missing_tmpdir_do_not_stop_a_build(scale, tmp_path):
    script = """
        import kernelpkg, os, sys
        sys.executable = ""
        sys.path += [f"/nowhere/{n}:{'x' * 240}" for n in range(600)]
        os.environ["PYTHONPATH"] = ":".join(sys.path)
        module = kernelpkg.get(sys.argv[1])
        assert module.wait(120)
        print((module.path / "bundle.json").read_text())
    """
    assert '"nvcc"' in python(script, scale, env={"TMPDIR": tmp_path / "gone"}).stdout


@pytest.mark.slow
def test_the_variables_that_an_isolated_python_ignores_do_not_stop_its_worker(published, registry):
    script = "import kernelpkg, sys; assert kernelpkg.get(sys.argv[1]).wait(60)"
    env = {"PYTHONHOME": "/another/python", "KERNELPKG_REGISTRY": registry}
    finish(start("-I", "-c", script, *published("m"), env=env))


def test_a_source_saved_after_get_fails_at_once(scale, cache):
    module = kernelpkg.get(scale)
    edit(scale / "scale.cu", "#include", "// saved again\n#include")
    with pytest.raises(kernelpkg.KernelpkgError, match="changed after it was asked for"):
        module.wait(60)
    assert not entries(cache)


def test_only_what_the_build_reads_is_copied(generated, tmp_path):
    (generated / "weights.safetensors").write_text("large")
    (generated / "include" / "unused.cuh").write_text("")
    (generated / "include" / "forced.h").write_text('#include "../beside.h"')
    (generated / "beside.h").write_text('#include "../outside.h"')
    (tmp_path / "outside.h").write_text("")
    os.mkfifo(generated / "pipe")
    edit(generated / "module.toml", '"-DOFFSET=0"', '"-include", "forced.h"')
    copy_own_inputs(load_sources(generated / "module.toml"), tmp_path / "to" / "copy")
    names = ["beside.h", "include/factor.cuh", "include/forced.h", "scale.cu"]
    assert sorted(snapshot(tmp_path / "to")) == [f"copy/{name}" for name in names]


@pytest.mark.slow
def test_generated_sources_may_be_rewritten_during_their_build(generated, cache):
    module, text = kernelpkg.get(generated), (generated / "scale.cu").read_text()
    (generated / "scale.cu").write_text("")
    eventually(lambda: entries(cache))
    (generated / "scale.cu").write_text(text)
    assert module.wait(60)


@pytest.mark.slow
@pytest.mark.parametrize("guard", ["1", "__has_include(NAMED(factor))"])
def test_a_header_that_only_the_compiler_finds_is_built_in_place(generated, guard):
    macros = "#define TEXT(x) #x\n#define NAMED(x) TEXT(x.cuh)\n"
    choice = f"#if {guard}\n#include NAMED(factor)\n#else\n#define kFactor 0\n#endif"
    edit(generated / "scale.cu", '#include "factor.cuh"', macros + choice)
    module = kernelpkg.get(generated)
    assert module.wait(120)
    assert '"include/factor.cuh"' in (module.path / "bundle.json").read_text()


@pytest.mark.slow
def test_a_module_is_built_while_its_registry_is_silent(scale, server, monkeypatch):
    monkeypatch.setenv("KERNELPKG_TIMEOUT", "3000")
    answered = threading.Event()
    server.inject(lambda request: answered.wait(), "index/")
    try:
        assert kernelpkg.get(scale).wait(timeout=300) and server.count("index/") == 1
    finally:
        answered.set()
