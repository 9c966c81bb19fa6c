"""`kernelpkg.get()` and its background job."""

import os
import signal
from pathlib import Path

import pytest

import kernelpkg
from kernelpkg.host import probe
from tests.support import server as faults
from tests.support.bundles import entries, publish, write_module
from tests.support.processes import mentioning
from tests.support.program import edit, eventually, python, report
from tests.support.program import kernelpkg as run


@pytest.fixture
def published(tmp_path, registry, server, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    publish(write_module(tmp_path / "data"), registry)
    return "data==1.0"


def test_a_miss_is_built_in_the_background(scale, cache):
    module = kernelpkg.get(scale)
    assert (module.state, module.ready, module.wait(timeout=0)) == ("pending", False, False)
    assert "not in the cache" in module.reason
    with pytest.raises(kernelpkg.KernelpkgError, match=r"(?s)scale is not ready.*module\.wait"):
        _ = module.path

    assert module.wait(timeout=120)
    assert (module.state, module.reason) == ("ready", None)
    assert next(module.path.glob("*.cubin")).read_bytes().startswith(b"\x7fELF")
    eventually(lambda: not list(cache.glob("jobs/*")))


def test_a_miss_is_downloaded_rather_than_built(scale, registry, server, monkeypatch):
    run("build", scale, "--publish", registry)
    monkeypatch.setenv("KERNELPKG_ALLOW_UNSIGNED", "1")
    monkeypatch.setenv("KERNELPKG_ON_MISS", "wait")
    assert kernelpkg.get(scale).ready
    assert server.count("blobs/") == 2  # the record and the cubin of this host's arch alone
    assert kernelpkg.get("scale==1.0.0").path == kernelpkg.get(scale).path


def test_the_job_is_detached_and_outlives_its_caller(published, server, cache):
    server.inject(faults.stall)
    script = """
        import kernelpkg, os, sys
        os.set_inheritable(os.pipe()[1], True)
        print(kernelpkg.get(sys.argv[1]).state)
    """
    assert python(script, published).stdout == "pending\n"  # returns only once the pipes close
    eventually(lambda: server.requests)

    (job,) = mentioning(cache)
    assert os.getsid(job) == job
    assert os.getpriority(os.PRIO_PROCESS, job) == min(os.nice(0) + 10, 19)
    assert not [fd for fd in Path(f"/proc/{job}/fd").iterdir() if "pipe:" in str(fd.readlink())]
    server.closing.set()
    eventually(lambda: entries(cache) and not mentioning(cache))


def test_a_killed_job_is_started_again(published, server, cache):
    server.inject(faults.stall)
    module = kernelpkg.get(published)
    eventually(lambda: server.requests)
    os.kill(*mentioning(cache), signal.SIGKILL)
    assert module.wait(60)


def test_parent_and_child_of_a_fork_both_become_ready(published, server):
    script = """
        import kernelpkg, os, sys
        module = kernelpkg.get(sys.argv[1])
        assert module.state == "pending"
        child = os.fork()
        os.write(1, b"%d " % module.wait(60))
        if child:
            assert os.waitpid(child, 0)[1] == 0
    """
    assert python(script, published).stdout == "1 1 "
    assert server.count("index/") == 1


def test_on_miss_error_starts_nothing(published, server, cache, monkeypatch):
    monkeypatch.setenv("KERNELPKG_ON_MISS", "error")
    with pytest.raises(kernelpkg.KernelpkgError, match="kernelpkg prewarm"):
        kernelpkg.get(published)
    assert not cache.exists()
    assert not server.requests


def test_a_compile_error_is_a_state_and_a_fix_is_picked_up(scale):
    edit(scale / "include" / "factor.cuh", "2.0f", "two")
    module = kernelpkg.get(scale)
    with pytest.raises(kernelpkg.KernelpkgError, match='identifier "two" is undefined'):
        module.wait(120)
    assert (module.state, '"two"' in module.reason) == ("failed", True)

    edit(scale / "include" / "factor.cuh", "two", "2.0f")
    assert kernelpkg.get(scale).wait(120)


@pytest.mark.skipif(bool(probe.visible_gpus()), reason="needs a machine with no GPU")
def test_with_no_gpu_and_no_arch_nothing_starts(scale, cache, monkeypatch):
    monkeypatch.delenv("KERNELPKG_ARCH")
    module = kernelpkg.get(scale)
    assert module.state == "failed"
    assert "no GPU was found" in module.reason
    assert not cache.exists()
    assert "KERNELPKG_ARCH" in run("download-kernels", code=1).stderr


@pytest.mark.gpu
def test_the_probe_agrees_with_cuda_and_does_not_start_it():
    script = """
        import os, sys
        from kernelpkg import settings
        from kernelpkg.host import probe
        host = probe.find_host(settings.load_settings())
        if os.fork() == 0:
            import torch
            assert torch.ones(1, device="cuda").item() == 1
            assert torch.cuda.get_device_capability() == host.arch.capability
            assert torch.cuda.get_device_name() == host.fact("gpu")
        else:
            sys.exit(os.wait()[1] != 0)
    """
    python(script)
    hidden = run("status", env={"CUDA_VISIBLE_DEVICES": ""}, code=1)
    assert "CUDA_VISIBLE_DEVICES hides them all" in hidden.stderr


@pytest.mark.parametrize(
    ("module", "said"),
    [("topp", "did you mean 'topk'"), ("../x==1", "not a module name"), ("a==", "version label")],
)
def test_an_unknown_module_is_an_error_with_a_hint(module, said):
    with pytest.raises(kernelpkg.KernelpkgError, match=said):
        kernelpkg.get(module)
    assert said in str(report("download-kernels", module, code=1))


def test_download_kernels_never_compiles_and_a_dry_run_writes_nothing(published, scale, cache):
    rows = report("prewarm", published, scale, "--dry-run")["modules"]
    assert [(r["state"], r["origin"]) for r in rows] == [
        ("available", "registry"),
        ("missing", "build"),
    ]
    assert not cache.exists()

    rows = report(
        "download-kernels", scale, published, "--sm", "90", "--cuda-version", "cu130", code=1
    )
    assert [row["state"] for row in rows["modules"]] == ["missing", "ready"]
    assert len(entries(cache)) == 1
