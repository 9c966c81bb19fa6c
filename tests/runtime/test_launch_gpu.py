import gc
import inspect
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import kernelpkg
from kernelpkg.errors import LaunchError
from kernelpkg.runtime import native
from tests.support.program import python

pytestmark = pytest.mark.gpu


def add(module, x, amount):
    y = torch.empty_like(x)
    module.kernels.add[(x.numel() + 255) // 256, 256](x, y, amount, x.numel())
    return y


@pytest.mark.usefixtures("either_path")
def test_every_type_arrives(probes):
    out = torch.zeros(8, dtype=torch.int64, device="cuda")
    echo = probes.kernels.echo[1, 1]
    seven = torch.tensor([0, 7], device="cuda")[1:]
    for _way in ("long", "short"):
        echo(out, None, True, -(2**31), 0.25, 2**32 - 1, -1.5, -(2**63), 2**64 - 2)
        assert out.tolist() == [-1, 1, -(2**31), 1, 2**32 - 1, -6, -(2**63), -2]
        echo(out, seven, np.False_, np.int16(3), 2, True, np.float32(0.5), 5, 6)
        assert out.tolist() == [7, 0, 3, 8, 1, 2, 5, 6]
        probes.kernels.nothing[1, 1]()
    torch.cuda.synchronize()


@pytest.mark.usefixtures("either_path")
def test_grids_and_blocks(probes):
    out = torch.zeros(6, dtype=torch.int64, device="cuda")
    probes.kernels.dimensions[(2, 3, 4), [5, np.int32(6)]](out)
    assert out.tolist() == [2, 3, 4, 5, 6, 1]
    probes.kernels.dimensions[0, 32](out)
    assert out.tolist() == [2, 3, 4, 5, 6, 1]


@pytest.mark.usefixtures("either_path")
def test_shared_memory_above_48_kb_and_the_limits_of_a_kernel(probes):
    x = torch.randn(24_000, device="cuda")
    y = torch.empty_like(x)
    probes.kernels.reverse[1, 256, x.nbytes](x, y, x.numel())
    assert torch.equal(y, x.flip(0))
    with pytest.raises(LaunchError, match=r"at most \d+ bytes of shared memory"):
        probes.kernels.reverse[1, 256, 1 << 20](x, y, 1)
    with pytest.raises(LaunchError, match="at most 256 threads"):
        probes.kernels.reverse[1, 512, 4](x, y, 1)
    with pytest.raises(LaunchError, match=r"\(y: ptr\) needs a CUDA tensor"):
        probes.kernels.reverse[1, 256, 4](x, y.cpu(), 1)
    with pytest.raises(LaunchError, match=r"\(x: ptr\) needs a dense tensor"):
        probes.kernels.reverse[1, 256, 4](x.to_sparse(), y, 1)
    with pytest.raises(LaunchError, match="cannot hold 2147483648"):
        probes.kernels.reverse[1, 256, 4](x, y, 2**31)
    with pytest.raises(LaunchError, match="takes 3 arguments, and was given 4"):
        probes.kernels.reverse[1, 256, 4](x, y, 1, 1)
    assert torch.equal(add(probes, x, 1), x + 1)


@pytest.mark.usefixtures("either_path")
def test_it_follows_the_current_stream(probes):
    x = torch.zeros(1000, device="cuda")
    add(probes, x, 0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.inference_mode():
        torch.cuda._sleep(100_000_000)
        x.fill_(5)
        assert add(probes, x, 1).eq(6).all()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.usefixtures("either_path")
def test_capture_and_replay_from_the_first_launch(probes, overlap):
    x = torch.zeros(256, device="cuda")
    kernel = probes.kernels.add.overlapping if overlap else probes.kernels.add
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for amount in range(10):
            kernel[1, 256](x, x, amount, 256)
    assert x.eq(0).all()
    graph.replay()
    graph.replay()
    kernel[1, 256](x, x, 1, 256)
    assert x.eq(91).all()


@pytest.mark.usefixtures("either_path")
def test_new_threads_share_a_kernel(probes):
    sums = torch.zeros(8, 32, device="cuda")
    rows, launch = list(sums), probes.kernels.add[1, 32]

    def work(index):  # touches nothing that would give the thread a context
        for _ in range(2000):
            launch(rows[index], rows[index], index, 32)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert sums[:, 0].tolist() == [2000 * index for index in range(8)]


@pytest.mark.usefixtures("either_path")
def test_another_current_context_is_left_as_it_was(probes):
    from cuda.bindings import driver

    x = torch.zeros(32, device="cuda")
    try:
        status, other = driver.cuCtxCreate(None, 0, 0)
    except TypeError:  # CUDA 12
        status, other = driver.cuCtxCreate(0, 0)
    assert not status
    try:
        probes.kernels.add[1, 32](x, x, 3, 32)
        assert int(driver.cuCtxGetCurrent()[1]) == int(other)
    finally:
        driver.cuCtxDestroy(other)
    assert x.eq(3).all()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.usefixtures("either_path")
def test_two_devices(probes):
    first, second = (torch.ones(32, device=index) for index in range(2))
    assert add(probes, second, 1).eq(2).all()
    assert torch.cuda.current_device() == 0
    with pytest.raises(LaunchError, match="is on cuda:1, but x is on cuda:0"):
        probes.kernels.add[1, 32](first, second, 1, 32)


@pytest.mark.usefixtures("either_path")
def test_memory_stays_flat_over_varied_launches(probes):
    x = torch.zeros(32, device="cuda")

    def held_after(grids):
        for grid in grids:
            probes.kernels.add[(grid % 200 + 1, grid // 200 + 1), 1](x, x, grid, 0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        early, late = held_after(range(100)), held_after(range(10_000))
    finally:
        tracemalloc.stop()
    assert late - early < 200_000  # the shapes that a kernel remembers


def test_a_busy_kernel_moves_to_the_native_launcher(probes, native_launcher, monkeypatch):
    late = native.NativeLauncher()
    late._has_looked = True  # as if the cache had lacked it at the first launch
    monkeypatch.setattr(native, "launcher", late)
    x = torch.zeros(32, device="cuda")
    for count in range(native.BUSY + 5):
        assert late.is_loaded == (count > native.BUSY), count
        probes.kernels.add[1, 32](x, x, 1, 32)
    assert x.tolist() == [native.BUSY + 5] * 32
    assert inspect.isbuiltin(probes.kernels.add._functions[0].submit)


def test_under_the_compiler(probes):
    kept = probes.kernels.add[1, 4]
    weight = torch.nn.Parameter(torch.ones(1000, device="cuda"))

    @torch.compile(fullgraph=True, dynamic=True)
    def step(x):
        y = add(probes, x.sin(), 0.5) * 2
        kept(y, y, 1.0, 4)
        return y + add(probes, weight, 1).sum()

    for size in (300, 7000):
        x = torch.randn(size, device="cuda")
        with torch.inference_mode():
            torch.testing.assert_close(step(x), step.__wrapped__(x))


def test_naming_a_kernel_or_making_a_switch_does_not_start_cuda(probes, shared_cache):
    script = """
        import os, sys, torch, kernelpkg
        module = kernelpkg.get(sys.argv[1])
        launch = module.kernels.add[1, 32]
        path = kernelpkg.switch(sys.argv[1], fast=lambda: "fast", fallback=lambda: "slow")
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        x = torch.zeros(32, device="cuda")
        launch(x, x, 2, 32)
        print(x[0].item(), path())
    """
    folder = Path(__file__).with_name("probes")
    assert python(script, folder, env={"KERNELPKG_CACHE": shared_cache}).stdout == "2.0 fast\n"


def test_a_switch_never_moves_inside_a_capture(scale):
    def fast(x):
        module.kernels.scale[1, 32](x, x, 32)
        return "fast"

    def fallback(x):
        x.add_(0)
        return "slow"

    x = torch.ones(32, device="cuda")
    path = kernelpkg.switch(scale, fast=fast, fallback=fallback)
    module = kernelpkg.get(scale)
    assert module.wait(300)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), ThreadPoolExecutor(1) as pool:
        assert path(x) == "slow"
        elsewhere = kernelpkg.switch(scale, fast=lambda: "fast", fallback=lambda: "slow")
        assert pool.submit(elsewhere).result() == "slow"
        with pytest.raises(kernelpkg.KernelpkgError, match="capture"):
            kernelpkg.agree()
    assert (path(x), elsewhere()) == ("fast", "fast")


def test_a_compiled_switch_launches_after_agree(probes):
    path = kernelpkg.switch(
        probes, fast=lambda x: add(probes, x, 1), fallback=lambda x: x + 2, auto=False
    )
    compiled = torch.compile(lambda x: path(x) * 10, fullgraph=True, backend="aot_eager")
    x = torch.zeros(10, device="cuda")
    assert compiled(x).eq(20).all()
    assert kernelpkg.agree() == ["probes"]
    assert compiled(x).eq(10).all()


def test_a_bundle_for_another_gpu_fails_to_load_and_the_fallback_serves(scale, monkeypatch):
    monkeypatch.setenv(
        "KERNELPKG_ARCH", "8.0" if torch.cuda.get_device_capability()[0] > 8 else "9.0"
    )
    monkeypatch.setenv("KERNELPKG_ON_MISS", "wait")
    path = kernelpkg.switch(scale, fast=lambda: "fast", fallback=lambda: "slow")
    assert path() == "slow"
    assert "cannot load the kernel scale on cuda:0" in path.reason
