"""Tune top-k for the batch sizes that a server captures."""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import topk, topk_plan
from kernelpkg.ops.topk_plan import MAX_COLUMNS, MAX_K, Shape
from kernelpkg.runtime.module import device_index
from kernelpkg.runtime.tuning import capture_buckets, tune

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def tune_top_k(
    batch_sizes: Iterable[int],
    *,
    columns: int,
    k: int,
    dtype: torch.dtype = torch.float32,
    max_batch_size: int | None = None,
    device: int | str | torch.device | None = None,
    group: "ProcessGroup | None" = None,
) -> dict[int, str]:
    """Make `top_k` use the fastest variant for each batch size, and return {size: variant}.

    Times are cached by device and bundle. Unless every rank is on the fast path, this returns {}.

    Args:
        batch_sizes: The numbers of rows to tune for.
        columns, k, dtype: Those of the calls to `top_k`.
        max_batch_size: Skip the sizes above this.
        device: The GPU. By default, the current one.
        group: The ranks that must all make this call. By default, all ranks.
    """
    if not topk_plan.supported(dtype, columns, k):
        raise InputError(
            f"the kernel does not take the top {k} of {columns} columns of {dtype}",
            f"it takes float32, float16 and bfloat16, {MAX_COLUMNS} columns and a k of {MAX_K}",
        )
    index = device_index(device)
    buckets = capture_buckets(batch_sizes, max_batch_size)
    shapes = {rows: Shape(dtype, rows, columns, k) for rows in buckets}
    module = topk.op.switch.module(index) if topk.op.switch.is_fast(index) else None
    variants = {
        rows: {str(v): v for v in topk_plan.variants(topk.describe_gpu(index), shape)}
        for rows, shape in (shapes.items() if module else ())
    }

    @functools.cache
    def sample() -> Tensor:
        generator = torch.Generator(f"cuda:{index}").manual_seed(0)  # leaves the server's alone
        size = buckets[-1], columns
        return torch.randn(size, dtype=dtype, device=generator.device, generator=generator)

    def make_run(rows: int, name: str) -> Callable[[], object]:
        return functools.partial(topk.launch, sample()[:rows], k, variants[rows][name])

    names = {rows: list(own) for rows, own in variants.items()}
    best = tune(module, f"top {k} of {columns} {dtype}", names, make_run, index, group)
    topk.use_variants(index, {shapes[rows]: variants[rows][name] for rows, name in best.items()})
    return best
