import pytest
import tilecopy
import torch

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (9, 0)
needs_hopper = pytest.mark.skipif(not HAS_HOPPER, reason="needs compute capability 9.0")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_hopper)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(64, 64), (1, 8), (333, 1000), (5, 7), (0, 8)])
def test_it_equals_torch(device, dtype, shape):
    x = torch.randn(shape, dtype=dtype, device=device)
    result = tilecopy.transpose(x)
    assert result.is_contiguous() and torch.equal(result, x.t())


@needs_hopper
def test_the_kernel_is_what_runs(monkeypatch):
    tilecopy.module.wait()
    monkeypatch.setattr(torch.Tensor, "clone", None)  # which the fallback needs
    x = torch.randn(100, 200, device="cuda")
    assert torch.equal(tilecopy.transpose(x), x.t())
