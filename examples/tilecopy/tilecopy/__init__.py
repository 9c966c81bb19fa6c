"""A matrix transpose. It uses torch's until its kernel is ready, and wherever that cannot run."""

from pathlib import Path

import torch
from torch import Tensor

import kernelpkg

_KERNELS = {torch.bfloat16: "transpose_bf16", torch.float32: "transpose_f32"}
_ROW_BYTES = 128  # of a tile
_THREADS = 256
_ALIGNMENT = 16  # of the rows that a tensor map can describe

module = kernelpkg.get(Path(__file__).parent / "transpose")


def transpose(x: Tensor) -> Tensor:
    """Return the transpose of a matrix, as a new contiguous tensor."""
    return _switch(x) if _suits_the_kernel(x) else _with_torch(x)


def _suits_the_kernel(x: Tensor) -> bool:
    if not (x.is_cuda and x.dtype in _KERNELS and x.ndim == 2 and x.numel()) or x.requires_grad:
        return False
    is_aligned = x.data_ptr() % _ALIGNMENT == 0 and x.shape[1] * x.itemsize % _ALIGNMENT == 0
    return x.is_contiguous() and is_aligned


def _with_kernel(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape[::-1])
    side = _ROW_BYTES // x.itemsize
    blocks = -(-x.shape[0] // side) * -(-x.shape[1] // side)
    tiles = kernelpkg.tensor_map(x, (side, side), swizzle=_ROW_BYTES)
    getattr(module.kernels, _KERNELS[x.dtype])[blocks, _THREADS](tiles, (out, *out.shape))
    return out


def _with_torch(x: Tensor) -> Tensor:
    return x.t().clone(memory_format=torch.contiguous_format)


_switch = kernelpkg.switch(module, fast=_with_kernel, fallback=_with_torch)
