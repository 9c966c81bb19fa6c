"""The k largest numbers of each row."""

import functools

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import topk_fallback, topk_plan
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.tensors import FORMAT_NAMES, wants_gradient
from kernelpkg.ops.topk_plan import Gpu, Layout, Shape, Variant
from kernelpkg.runtime.fast_launch import Launch

_tuned: dict[tuple[int, Shape], Variant] = {}  # by device and shape


def top_k(x: Tensor, k: int, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """Return the k largest numbers along the last dimension, best first, and their int64 indices.

    Args:
        x: Any tensor. NaN is the largest number, 0 equals -0, and ties go to the lower index.
        k: How many to take, from 0 to `x.shape[-1]`.
        sorted: Accepted as in `torch.topk`. Sorting costs so little that it is always done.
    """
    if x.ndim == 0 or not 0 <= k <= x.shape[-1]:
        raise InputError(f"cannot take the top {k} of a tensor of shape {tuple(x.shape)}")
    if wants_gradient(x):
        indices = op(x.detach(), k)[1]
        return x.gather(-1, indices), indices
    return op(x, k)


def launch(x: Tensor, k: int, variant: Variant | None = None) -> tuple[Tensor, Tensor]:
    """Run the kernel with `variant`, or else the tuned variant, or else the default one."""
    if x.ndim != 2:
        values, indices = launch(x.reshape(x.shape[:-1].numel(), x.shape[-1]), k, variant)
        return values.view(*x.shape[:-1], k), indices.view(*x.shape[:-1], k)
    rows, columns = x.shape
    plan = _plan(x.get_device(), x.dtype, rows, columns, k, variant)
    if plan is None:
        return topk_fallback.top_k(x, k)
    kernel, (capacity, segment_shift, _) = plan
    row_stride, column_stride = x.stride()
    if column_stride != 1:
        x, row_stride = x.contiguous(), columns
    values = x.new_empty(rows, k)
    indices = torch.empty_like(values, dtype=torch.int64)
    kernel(x, values, indices, row_stride, columns, k, capacity, segment_shift)
    return values, indices


def describe_gpu(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, has_clusters=properties.major >= 9)


def use_variants(device: int, best: dict[Shape, Variant]) -> None:
    _tuned.update({(device, shape): variant for shape, variant in best.items()})
    _plan.cache_clear()


@functools.lru_cache(maxsize=256)
def _plan(
    device: int, dtype: torch.dtype, rows: int, columns: int, k: int, variant: Variant | None
) -> tuple[Launch, Layout] | None:
    if rows == 0 or not topk_plan.supported(dtype, columns, k):
        return None
    shape = Shape(dtype, rows, columns, int(k))
    blocks, threads = (
        variant
        or _tuned.get((device, shape))
        or topk_plan.default_variant(describe_gpu(device), shape)
    )
    layout = topk_plan.layout(shape, threads)
    kernel = op.kernel(f"topk_{FORMAT_NAMES[dtype]}_x{blocks}", device)
    return kernel[rows * blocks, threads, layout.shared_bytes], layout


def _shapes(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


op = Builtin("topk", "top_k", fast=launch, fallback=topk_fallback.top_k, shapes=_shapes)
