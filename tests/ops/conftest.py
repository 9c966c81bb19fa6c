import os

import pytest
import torch

from kernelpkg.ops import (
    dispatch,
    moe_fallback,
    routing,
    sparse,
    sparse_fallback,
    topk,
    topk_fallback,
)

OPS = [topk.op, sparse._op, routing._op, dispatch._dispatch, dispatch._combine]
FALLBACKS = [
    (topk_fallback, "top_k"),
    (sparse_fallback, "sparse_metadata"),
    (moe_fallback, "route"),
    (moe_fallback, "dispatch"),
    (moe_fallback, "combine"),
]
FALLBACK = pytest.param("fallback", marks=pytest.mark.gpu)
KERNEL = pytest.param("kernel", marks=pytest.mark.gpu)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """Every op is on its fast path. BUILT_OPS_CACHE may name a cache that has the modules."""
    cache = os.environ.get("BUILT_OPS_CACHE") or tmp_path_factory.mktemp("built")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNELPKG_CACHE", str(cache))
        patch.setenv("KERNELPKG_ON_MISS", "background")
        modules = [op.switch.module(0) for op in OPS]
    assert all(module.wait(300) for module in modules)
    assert all(op.switch.is_fast(0) for op in OPS)


@pytest.fixture
def kernels_only(built, monkeypatch):
    """Falling back fails the test, and new tensors start out as NaN or the largest integer."""
    for module, name in FALLBACKS:
        monkeypatch.setattr(module, name, lambda *_: pytest.fail("the fallback ran"))
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def fallbacks_only(monkeypatch):
    for op in OPS:
        monkeypatch.setattr(op.switch, "is_fast", lambda _device: False)


@pytest.fixture(params=["cpu", FALLBACK, KERNEL])
def device(request):
    """Runs a test on each path that shares the contract."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue(f"{request.param}s_only")
    return "cuda"


@pytest.fixture(params=[FALLBACK, KERNEL])
def gpu_path(request):
    request.getfixturevalue(f"{request.param}s_only")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    """Runs a test on the CPU, and on the GPU with the ops free to choose their path."""
    if request.param == "cuda":
        request.getfixturevalue("built")
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
