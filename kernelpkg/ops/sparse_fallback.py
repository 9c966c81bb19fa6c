"""Sparse-attention metadata in torch. It never reads a value back, so a graph can capture it."""

import torch
from torch import Tensor

MAX_GROUP_SIZE = 8  # a mask is one byte

# The blocks, the masks and, end to end to save allocations, the counts, kv_lens and group_offsets.
Tables = tuple[Tensor, Tensor, Tensor]


def most_groups(tokens: int, requests: int, group_size: int) -> int:
    """Return the most groups that any split of the tokens among the requests can make."""
    return min(tokens, (tokens + requests * (group_size - 1)) // group_size)


def sparse_metadata(
    selected: Tensor,
    query_offsets: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    block_size: int,
    blocks_per_page: int,
    group_size: int,
) -> Tables:
    tokens = selected.shape[0]
    table_blocks = page_table.shape[1] * blocks_per_page
    request, first, queries, first_sees = _groups(query_offsets, seq_lens, tokens, group_size)

    query = torch.arange(group_size, dtype=torch.int32, device=selected.device)[:, None]
    sees = torch.where(query < queries[:, None, None], first_sees[:, None, None] + query, 0)
    reach = ((sees - 1) // block_size + 1).clamp_max(table_blocks)
    rows = (first[:, None] + query.T).clamp_max(tokens - 1)
    picks = torch.cat([selected[rows], sees // block_size], -1)
    picks = torch.where((picks >= 0) & (picks < reach), picks, table_blocks)

    # Sorted by block and then query, equal blocks are adjacent and the ignored picks come last.
    pairs = (picks * MAX_GROUP_SIZE + query).flatten(1).sort().values
    block = pairs // MAX_GROUP_SIZE
    used = block < table_blocks
    starts = _differs_from_previous(block)
    place = starts.cumsum(1) - 1
    counts = (starts & used).sum(1, dtype=torch.int32)
    bits = (_differs_from_previous(pairs) & used) * (1 << pairs % MAX_GROUP_SIZE)
    masks = torch.zeros_like(pairs).scatter_add(1, place, bits)
    logical = torch.zeros_like(pairs).scatter(1, place, block * used)

    page = page_table[request[:, None], logical // blocks_per_page]
    mapped = (masks != 0) & (page >= 0)
    blocks = torch.where(mapped, page * blocks_per_page + logical % blocks_per_page, -1)
    in_last = (first_sees + queries - 1 - logical.amax(1) * block_size).clamp_max(block_size)
    kv_lens = torch.where(counts > 0, (counts - 1) * block_size + in_last, 0)
    end = first[-1:] + queries[-1:] if tokens else first.new_zeros(1)
    return blocks, (masks * mapped).byte(), torch.cat([counts, kv_lens, first, end])


def _groups(
    query_offsets: Tensor, seq_lens: Tensor, tokens: int, group_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each group's request, first query, query count, and tokens its first query sees."""
    requests = seq_lens.shape[0]
    offsets = query_offsets.clamp(0, tokens)
    sizes = (offsets.diff().clamp_min(0) + group_size - 1) // group_size
    ends = sizes.cumsum(0, dtype=torch.int32)
    group = torch.arange(
        most_groups(tokens, requests, group_size), dtype=torch.int32, device=offsets.device
    )
    request = torch.searchsorted(ends, group, right=True)
    spare = request == requests
    request = request.clamp_max(requests - 1)
    first = offsets[request] + (group - (ends - sizes)[request]) * group_size
    left = offsets[1:][request] - first
    queries = torch.where(spare, 0, left.clamp_max(group_size))
    first_sees = seq_lens[request].clamp_min(0) - left + 1
    return request, torch.where(spare, offsets[-1], first), queries, first_sees


def _differs_from_previous(rows: Tensor) -> Tensor:
    return rows.diff(prepend=rows.new_full((rows.shape[0], 1), -1)) != 0
