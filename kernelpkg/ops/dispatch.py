"""Move tokens to their experts, and the experts' outputs back."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import moe_fallback
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.routing import MAX_EXPERTS
from kernelpkg.ops.tensors import (
    FORMAT_NAMES,
    VECTOR_BYTES,
    WARP,
    as_indices,
    ceil_div,
    check_tensor,
    wants_gradient,
)

MAX_ASSIGNMENTS = 2**30
SORT_THREADS = 1024
SORT_BLOCKS = 128
SHORTEST_CHUNK = 128
MOVE_THREADS = 256


class Dispatched(NamedTuple):
    tokens: Tensor
    """(tokens * k, hidden): a row for each choice, sorted by expert and then by token."""
    offsets: Tensor
    """int32: expert e has the rows from offsets[e] to offsets[e + 1]."""
    slots: Tensor
    """int32 (tokens, k): the row of each choice, negative for a dropped one."""


def moe_dispatch(x: Tensor, experts: Tensor, num_experts: int) -> Dispatched:
    """Copy each token's row once for each of its experts, and sort the rows by expert.

    Args:
        x: (tokens, hidden), of any dtype.
        experts: (tokens, k), int32 or int64: each token's choices, as from `moe_route`.
        num_experts: A choice outside `range(num_experts)` is dropped, and its row comes last.
    """
    experts = as_indices("experts", experts, 2, x.device)
    tokens, k = experts.shape
    if x.ndim != 2 or x.shape[0] != tokens:
        raise InputError(f"x must be ({tokens} tokens, hidden), not of shape {tuple(x.shape)}")
    if num_experts < 1 or k < 1 or tokens * k > MAX_ASSIGNMENTS:
        raise InputError(f"cannot send {tokens} tokens to {k} of {num_experts} experts each")
    run = moe_fallback.dispatch if wants_gradient(x) else _dispatch
    return Dispatched(*run(x, experts, num_experts))


def moe_combine(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    """Return (tokens, hidden), where row t is the sum of `weights[t, j] * y[slots[t, j]]`.

    Args:
        y: (rows, hidden), floats of 16 bits or more: the experts' outputs.
        slots: (tokens, k), as from `moe_dispatch`. A slot outside `y` adds nothing.
        weights: (tokens, k), as from `moe_route`.
    """
    device = y.device
    slots = as_indices("slots", slots, 2, device)
    check_tensor("weights", weights, 2, device)
    if y.ndim != 2 or not y.is_floating_point() or y.itemsize < 2:
        raise InputError(
            f"y must be (rows, hidden) floats of 16 bits or more, not {y.dtype} {tuple(y.shape)}"
        )
    if weights.shape != slots.shape:
        raise InputError(
            f"weights have shape {tuple(weights.shape)}, but slots have {tuple(slots.shape)}"
        )
    run = moe_fallback.combine if wants_gradient(y) or wants_gradient(weights) else _combine
    return run(y, slots, weights.float())


def _fast_dispatch(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    x = x.contiguous()
    row_vectors = _vectors_per_row(x)
    if not row_vectors or num_experts > MAX_EXPERTS:
        return moe_fallback.dispatch(x, experts, num_experts)
    tokens, k = experts.shape
    device = x.get_device()
    rows, offsets, slots = _dispatch_shapes(x, experts, num_experts)
    chunk = max(ceil_div(tokens * k, SORT_BLOCKS), SHORTEST_CHUNK)
    _dispatch.kernel("sort_assignments", device)[ceil_div(tokens * k, chunk), SORT_THREADS](
        experts, slots, offsets, tokens * k, num_experts, chunk
    )
    scatter = _dispatch.kernel("scatter_tokens", device)
    scatter[_move_launch(tokens, row_vectors)](x, slots, rows, row_vectors, k)
    return rows, offsets, slots


def _fast_combine(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    y = y.contiguous()
    row_vectors = _vectors_per_row(y)
    tokens, k = slots.shape
    if not row_vectors or tokens == 0 or y.dtype not in FORMAT_NAMES:
        return moe_fallback.combine(y, slots, weights)
    out = _combine_shapes(y, slots, weights)
    combine = _combine.kernel(f"combine_{FORMAT_NAMES[y.dtype]}", y.get_device())
    combine[_move_launch(tokens, row_vectors)](
        y, slots, weights.contiguous(), out, y.shape[0], row_vectors, k
    )
    return out


def _vectors_per_row(rows: Tensor) -> int:
    """Return the 16-byte vectors in a row, or 0 if the rows are unaligned or there are none."""
    count, width = rows.shape
    vectors, ragged = divmod(width * rows.itemsize, VECTOR_BYTES)
    return 0 if ragged or count == 0 or rows.data_ptr() % VECTOR_BYTES else vectors


def _move_launch(tokens: int, row_vectors: int) -> tuple[int, int]:
    """Return a grid and block with a thread for each vector of each token, and few spare."""
    blocks_per_row = ceil_div(row_vectors, MOVE_THREADS)
    return tokens * blocks_per_row, WARP * ceil_div(row_vectors, WARP * blocks_per_row)


def _dispatch_shapes(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.new_empty(experts.numel(), x.shape[1])
    return rows, experts.new_empty(num_experts + 1), torch.empty_like(experts)


def _combine_shapes(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    return y.new_empty(slots.shape[0], y.shape[1])


_dispatch = Builtin(
    "moe",
    "moe_dispatch",
    fast=_fast_dispatch,
    fallback=moe_fallback.dispatch,
    shapes=_dispatch_shapes,
)
_combine = Builtin(
    "moe", "moe_combine", fast=_fast_combine, fallback=moe_fallback.combine, shapes=_combine_shapes
)
