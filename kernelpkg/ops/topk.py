"""The k largest numbers of each row."""

import functools

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import topk_fallback, topk_plan
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.tensors import FORMAT_NAMES, wants_gradient
from kernelpkg.ops.topk_plan import MAX_COLUMNS, MAX_K, Gpu, Layout, Variant
from kernelpkg.runtime.launcher import Launch

# By (device, dtype, columns, k): the best variant for each tuned batch size, in ascending order.
_tuned: dict[tuple[int, torch.dtype, int, int], dict[int, Variant]] = {}


def top_k(x: Tensor, k: int, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The k largest numbers along the last dimension, best first, and their int64 indices.

    NaN is the largest number, the two zeros are equal, and ties go to the lower index. Sorting
    costs so little that the result is the same when `sorted` is false.
    """
    if x.ndim == 0 or not 0 <= k <= x.shape[-1]:
        raise InputError(f"cannot take the top {k} of a tensor of shape {tuple(x.shape)}")
    if wants_gradient(x):
        indices = top_k(x.detach(), k)[1]
        return x.gather(-1, indices), indices
    return _op(x, k)


def supported(dtype: torch.dtype, columns: int, k: int) -> bool:
    return dtype in FORMAT_NAMES and 0 < k <= MAX_K and columns <= MAX_COLUMNS


@functools.cache
def describe_gpu(device: int) -> Gpu:
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, has_clusters=properties.major >= 9)


def use_variants(
    device: int, dtype: torch.dtype, columns: int, k: int, best: dict[int, Variant]
) -> None:
    """From now on, rows up to each key of `best` are launched as its value."""
    shape = device, dtype, columns, k
    _tuned[shape] = dict(sorted((_tuned.get(shape, {}) | best).items()))
    _plan.cache_clear()


def _fast(x: Tensor, k: int, variant: Variant | None = None) -> tuple[Tensor, Tensor]:
    if x.ndim != 2:
        values, indices = _fast(x.reshape(x.shape[:-1].numel(), x.shape[-1]), k, variant)
        return values.view(*x.shape[:-1], k), indices.view(*x.shape[:-1], k)
    rows, columns = x.shape
    plan = _plan(x.get_device(), x.dtype, rows, columns, k, variant)
    if plan is None:
        return topk_fallback.top_k(x, k)
    launch, (capacity, segment_shift, _) = plan
    row_stride, column_stride = x.stride()
    if column_stride != 1:
        x, row_stride = x.contiguous(), columns
    values = x.new_empty((rows, k))
    indices = x.new_empty((rows, k), dtype=torch.int64)
    launch(x, values, indices, row_stride, columns, k, capacity, segment_shift)
    return values, indices


@functools.lru_cache(maxsize=256)
def _plan(
    device: int, dtype: torch.dtype, rows: int, columns: int, k: int, variant: Variant | None
) -> tuple[Launch, Layout] | None:
    if rows == 0 or not supported(dtype, columns, k):
        return None
    tuned = _tuned.get((device, dtype, columns, k), {})
    blocks, threads = (
        variant
        or next((best for bucket, best in tuned.items() if rows <= bucket), None)
        or topk_plan.default_variant(describe_gpu(device), rows, columns * dtype.itemsize, k)
    )
    layout = topk_plan.layout(columns, dtype.itemsize, k, threads)
    kernel = _op.kernel(f"topk_{FORMAT_NAMES[dtype]}_x{blocks}", device)
    return kernel[rows * blocks, threads, layout.shared_bytes], layout


def _shapes(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = *x.shape[:-1], k
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int64)


_op = Builtin("topk", "top_k", fast=_fast, fallback=topk_fallback.top_k, shapes=_shapes)
