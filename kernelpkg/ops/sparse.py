"""The index tables for block-sparse attention over a paged KV cache."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import sparse_fallback
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.sparse_fallback import MAX_GROUP_SIZE, Tables, most_groups
from kernelpkg.ops.tensors import MAX_SHARED_BYTES, WARP, as_indices, ceil_div
from kernelpkg.runtime.fast_launch import Launch

MAX_CONTEXT = 2**27  # tokens; a block's number and a query's then fit in one int32
WARPS_TO_FILL_A_GPU = 8192  # few groups get large blocks, because then only latency counts


class SparseMetadata(NamedTuple):
    """A row for each group of adjacent queries. Spare groups, with no queries, come last."""

    blocks: Tensor
    """int32: the physical blocks that any query of the group uses, in sequence order, then -1."""
    masks: Tensor
    """uint8, shaped as `blocks`: bit i is set if the group's query i uses the block."""
    counts: Tensor
    """int32: the number of blocks."""
    kv_lens: Tensor
    """int32: the tokens in those blocks, the last one counted only up to the group's last query."""
    group_offsets: Tensor
    """int32, one longer: group g has the queries from group_offsets[g] to group_offsets[g + 1]."""


def sparse_metadata(
    selected: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    *,
    block_size: int,
    page_size: int | None = None,
    group_size: int = MAX_GROUP_SIZE,
) -> SparseMetadata:
    """Merge the blocks that adjacent queries selected, so that attention loads each only once.

    Args:
        selected: (queries, n): each query's logical blocks. Negative and later blocks are ignored.
            A query whose own block is only partly filled always uses that block too.
        query_offsets: (requests + 1): where each request's queries start, and the last one's end.
        seq_lens: (requests): each request's tokens, of which its queries are the last.
        page_table: (requests, pages): each request's physical pages.
        block_size: The tokens in a block.
        page_size: The tokens in a page: a multiple of `block_size`, and by default the same.
        group_size: The most queries in a group, from 1 to 8.
    """
    device = selected.device
    selected = as_indices("selected", selected, 2, device)
    query_offsets = as_indices("query_offsets", query_offsets, 1, device)
    seq_lens = as_indices("seq_lens", seq_lens, 1, device)
    page_table = as_indices("page_table", page_table, 2, device)
    requests, pages = page_table.shape
    page_size = block_size if page_size is None else page_size
    if seq_lens.shape[0] != requests or query_offsets.shape[0] != requests + 1:
        raise InputError(
            f"a page table of {requests} requests needs {requests} seq_lens and {requests + 1} "
            f"query_offsets, not {seq_lens.shape[0]} and {query_offsets.shape[0]}"
        )
    if selected.shape[0] > 0 and requests == 0:
        raise InputError("there are queries, but the page table has no requests")
    if block_size < 1 or page_size % block_size != 0:
        raise InputError(f"a page of {page_size} tokens cannot be cut into blocks of {block_size}")
    if not 0 < pages * page_size <= MAX_CONTEXT:
        raise InputError(
            f"the page table must span 1 to {MAX_CONTEXT} tokens, not {pages} pages of {page_size}"
        )
    if not 1 <= group_size <= MAX_GROUP_SIZE:
        raise InputError(f"group_size must be 1 to {MAX_GROUP_SIZE}, not {group_size}")
    blocks, masks, lengths = _op(
        selected,
        query_offsets,
        seq_lens,
        page_table,
        block_size,
        page_size // block_size,
        group_size,
    )
    groups = blocks.shape[0]
    return SparseMetadata(blocks, masks, *lengths.split_with_sizes((groups, groups, groups + 1)))


def _fast(
    selected: Tensor, query_offsets: Tensor, seq_lens: Tensor, page_table: Tensor, *sizes: int
) -> Tables:
    plan = _plan(selected.get_device(), *selected.shape, *page_table.shape, *sizes)
    if plan is None:
        return sparse_fallback.sparse_metadata(
            selected, query_offsets, seq_lens, page_table, *sizes
        )
    kernel, groups, capacity, numbers = plan
    tables = _allocate(selected, groups, capacity)
    kernel(selected, query_offsets, seq_lens, page_table, *tables, *numbers)
    return tables


@functools.lru_cache(maxsize=256)
def _plan(device: int, *numbers: int) -> tuple[Launch, int, int, tuple[int, ...]] | None:
    tokens, selections, requests, pages, _, blocks_per_page, group_size = numbers
    groups, capacity = most_groups(tokens, requests, group_size), group_size * (selections + 1)
    bitmap_words = 2 * ceil_div(pages * blocks_per_page, 32)
    shared_bytes = 4 * (bitmap_words + capacity + ceil_div(capacity, 4))
    if groups == 0 or shared_bytes > MAX_SHARED_BYTES:
        return None
    most_warps = min(max(WARPS_TO_FILL_A_GPU // groups, MAX_GROUP_SIZE), 32)
    team = WARP * min(selections // WARP + 1, most_warps // group_size)
    kernel = _op.kernel("sparse_metadata", device).overlapping
    return kernel[groups, group_size * team, shared_bytes], groups, capacity, numbers


def _allocate(like: Tensor, groups: int, capacity: int) -> Tables:
    blocks = like.new_empty(groups, capacity)
    return blocks, torch.empty_like(blocks, dtype=torch.uint8), like.new_empty(3 * groups + 1)


def _shapes(selected: Tensor, _: Tensor, seq_lens: Tensor, *rest: Any) -> Tables:
    tokens, selections = selected.shape
    group_size = rest[-1]
    groups = most_groups(tokens, seq_lens.shape[0], group_size)
    return _allocate(selected, groups, group_size * (selections + 1))


_op = Builtin(
    "sparse_metadata",
    "sparse_metadata",
    fast=_fast,
    fallback=sparse_fallback.sparse_metadata,
    shapes=_shapes,
)
