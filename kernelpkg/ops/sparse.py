"""The index tables for block-sparse attention over a paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import sparse_fallback
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.sparse_fallback import MAX_GROUP_SIZE, Tables, most_groups
from kernelpkg.ops.tensors import MAX_SHARED_BYTES, WARP, as_indices, ceil_div

MAX_CONTEXT = 2**27  # tokens; a block's number and a query's then fit in one int32
FEW_GROUPS = 256  # up to here each gets a large block, because only latency counts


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
    """Merges the blocks that adjacent queries selected, so that attention loads each only once.

    `selected[t]` lists logical blocks for query t. Request r owns the queries from
    `query_offsets[r]` to `query_offsets[r + 1]`, which are the last of its `seq_lens[r]` tokens.
    Its pages are `page_table[r]`. Negative entries and blocks after the query are ignored. A query
    whose own block is only partly filled always uses it.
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
    sizes = block_size, page_size // block_size, group_size
    return SparseMetadata(*_op(selected, query_offsets, seq_lens, page_table, *sizes))


def _fast(
    selected: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    block_size: int,
    blocks_per_page: int,
    group_size: int,
) -> Tables:
    inputs = selected, query_offsets, seq_lens, page_table
    sizes = block_size, blocks_per_page, group_size
    tokens, selections = selected.shape
    requests, pages = page_table.shape
    capacity = group_size * (selections + 1)
    shared_bytes = 8 * ceil_div(pages * blocks_per_page, 32) + 5 * capacity + 3
    if tokens == 0 or shared_bytes > MAX_SHARED_BYTES:
        return sparse_fallback.sparse_metadata(*inputs, *sizes)
    tables = _shapes(*inputs, *sizes)
    groups = tables[0].shape[0]
    most_warps = 32 if groups <= FEW_GROUPS else 8
    threads = group_size * WARP * min(selections // WARP + 1, most_warps // group_size)
    kernel = _op.kernel("sparse_metadata", selected.get_device()).overlapping
    kernel[groups, threads, shared_bytes](
        *inputs, *tables, tokens, selections, requests, pages, *sizes
    )
    return tables


def _shapes(
    selected: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    block_size: int,
    blocks_per_page: int,
    group_size: int,
) -> Tables:
    tokens, selections = selected.shape
    groups = most_groups(tokens, seq_lens.shape[0], group_size)
    table = groups, group_size * (selections + 1)
    empty = selected.new_empty
    return (
        empty(table),
        empty(table, dtype=torch.uint8),
        empty(groups),
        empty(groups),
        empty(groups + 1),
    )


_op = Builtin(
    "sparse_metadata",
    "sparse_metadata",
    fast=_fast,
    fallback=sparse_fallback.sparse_metadata,
    shapes=_shapes,
)
