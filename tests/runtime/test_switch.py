"""A switch in one process. `files` modules load with no GPU and build with no compiler."""

import copy
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import kernelpkg
from kernelpkg.errors import InputError, MissError
from kernelpkg.runtime.switch import BuiltinSwitch
from tests.support.bundles import write_module
from tests.support.program import edit, eventually, python


def switch(module, **options):
    return kernelpkg.switch(module, fast=lambda: "fast", fallback=lambda: "slow", **options)


@pytest.fixture
def missing(tmp_path):
    return write_module(tmp_path / "data")


@pytest.fixture
def ready(missing, shared_cache, monkeypatch):
    monkeypatch.setenv("KERNELPKG_CACHE", str(shared_cache))
    assert kernelpkg.get(missing).wait(120)
    return missing


def test_it_moves_at_the_first_call_after_the_module_is_ready(missing, caplog):
    path = switch(missing)
    assert [path() for _ in range(100)] == ["slow"] * 100
    assert "a background job is getting it" in path.reason
    assert kernelpkg.get(missing).wait(120)
    assert not path.is_fast
    assert (path(), path.is_fast, path.reason) == ("fast", True, None)
    assert caplog.text.count("data is on its fallback: no bundle for sm_90") == 1


def test_a_hit_is_fast_from_its_first_call_and_passes_arguments_on(ready, caplog):
    path = kernelpkg.switch(ready, fast=lambda *a, **k: (a, k), fallback=pytest.fail)
    assert path(1, self=2) == ((1,), {"self": 2})
    assert not caplog.text


def test_threads_never_see_it_move_back(missing):
    path = switch(missing)

    def paths(_thread):
        seen = []
        while seen[-50:] != ["fast"] * 50:
            seen.append(path())
            time.sleep(0.001)
        return seen

    with ThreadPoolExecutor(4) as pool:
        for seen in pool.map(paths, range(4)):
            assert "slow" not in seen[seen.index("fast") :]


@pytest.mark.parametrize("policy", ["background", "wait"])
def test_a_failed_build_leaves_the_fallback_serving(scale, policy, monkeypatch, caplog):
    monkeypatch.setenv("KERNELPKG_ON_MISS", policy)
    edit(scale / "scale.cu", "kFactor *", "undeclared *")
    path = switch(scale)
    eventually(lambda: path() == "slow" and "undeclared" in caplog.text)
    assert kernelpkg.agree() == []
    assert path() == "slow"
    assert "undeclared" in path.reason


def test_on_miss_error_raises(missing, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ON_MISS", "error")
    with pytest.raises(MissError, match="prewarm"):
        switch(missing)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_only_a_declared_host_switches(probes, scale, monkeypatch, cache):
    declared = switch(probes)
    assert declared() == "fast"
    monkeypatch.delenv("KERNELPKG_ARCH")
    undeclared = switch(scale)
    assert undeclared() == "slow"
    assert "no GPU was found" in undeclared.reason
    assert not cache.exists()


def test_without_auto_only_agree_moves_it(ready):
    path = switch(ready, auto=False)
    twin = copy.deepcopy(path)
    assert path() == "slow"
    assert "auto=False" in path.reason
    assert kernelpkg.agree() == ["data"]
    assert (path(), twin(), switch(ready, auto=False)()) == ("fast", "fast", "fast")
    assert kernelpkg.agree() == []


def test_edited_sources_do_not_inherit_the_fast_path(ready):
    before = switch(ready)
    assert before() == "fast"
    (ready / "files/a.bin").write_text("edited")
    after = switch(ready)
    assert (before(), after()) == ("fast", "slow")
    eventually(lambda: after() == "fast")


def test_a_rank_to_be_does_not_move_by_itself(ready, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    path = switch(ready)
    assert path() == "slow"
    assert "several ranks" in path.reason
    with pytest.raises(InputError, match="init_process_group"):
        kernelpkg.agree()
    assert path() == "slow"


def test_a_forked_child_moves_by_itself_unless_it_becomes_a_rank(missing):
    script = """
        import os, sys, kernelpkg
        path = kernelpkg.switch(sys.argv[1], fast=lambda: "fast", fallback=lambda: "slow")
        def forked(**variables):
            if not (child := os.fork()):
                os.environ.update(variables)
                kernelpkg.get(sys.argv[1]).wait()
                os.write(1, path().encode() + b" ")
                os._exit(0)
            os.waitpid(child, 0)  # the background job is a child too
        first = path()
        forked()
        second = path()
        forked(WORLD_SIZE="2")
        print(first, second, sorted({"torch", "dataclasses"} & set(sys.modules)))
    """
    assert python(script, missing).stdout == "fast slow slow fast []\n"


def test_compiled_code_follows_the_switch_and_compiles_once_for_each_path(ready):
    graphs = []
    hit = kernelpkg.switch(ready, fast=lambda x, by: x + by, fallback=lambda x, by: x - by)
    held = kernelpkg.switch(ready, fast=lambda x: x * 10, fallback=lambda x: x * 100, auto=False)

    @torch.compile(fullgraph=True, backend=lambda graph, _inputs: graphs.append(graph) or graph)
    def step(x):
        return held(hit(x, by=1))

    with torch.inference_mode():
        x = torch.ones(1)
        assert [step(x).item(), hit(1, 1), step(x).item()] == [200, 2, 200]
        assert kernelpkg.agree() == ["data"]
        assert [step(x).item(), step(x).item()] == [20, 20]
    assert len(graphs) == 2


def test_a_builtin_acquires_nothing_until_a_gpu_or_agree_needs_it(missing, cache):
    builtin = BuiltinSwitch(str(missing))
    assert not builtin.is_fast(-1)
    assert not cache.exists()
    eventually(lambda: kernelpkg.agree() == ["data"])
    assert builtin.is_fast(0) and builtin.is_fast(3) and not builtin.is_fast(-1)


def test_a_builtin_is_resolved_for_each_kind_of_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ARCH", "9.0,8.0")
    module = write_module(tmp_path / "data", extra='[requires]\ncapability = "9.0"')
    builtin = BuiltinSwitch(os.fspath(module))
    eventually(lambda: builtin.is_fast(0))
    eventually(lambda: builtin.module(1).state == "failed")
    assert not builtin.is_fast(1)


def test_a_path_that_is_not_a_function_is_refused(missing):
    with pytest.raises(InputError, match="fallback must be a function"):
        kernelpkg.switch(missing, fast=print, fallback=None)


@pytest.mark.parametrize("module", [None, ["a"], "flashinfer/topk==0.7.2"])
def test_what_cannot_be_switched_on_is_refused(module):
    with pytest.raises(InputError):
        switch(module)


def test_it_steps_back_when_a_group_of_one_gives_way_to_several_ranks(ready, tmp_path):
    script = """
        import os, sys, kernelpkg, torch.distributed as dist
        dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 1), rank=0, world_size=1)
        path = kernelpkg.switch(sys.argv[1], fast=lambda: "fast", fallback=lambda: "slow")
        print(path(), path())
        dist.destroy_process_group()
        os.environ["WORLD_SIZE"] = "2"
        child = os.fork()
        store = dist.FileStore(sys.argv[2] + "2", 2)
        dist.init_process_group("gloo", store=store, rank=int(not child), world_size=2)
        if child:
            print(path())
        dist.barrier()
        os.waitpid(child, 0) if child else os._exit(0)
    """
    result = python(script, ready, tmp_path / "store", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout.split() == ["fast", "fast", "slow"]
