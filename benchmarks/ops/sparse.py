"""Sparse-attention metadata, beside its fallback and FlashInfer's module."""

from functools import partial

import torch
from flashinfer.attention.prims_ts.q_token_kv_block_sparse_metadata import (
    _build_q_token_kv_block_sparse_metadata as flashinfer_metadata,  # it has no public entry alone
)

from benchmarks.ops.timing import measure, print_header, print_row
from kernelpkg.ops import sparse_fallback, sparse_metadata

PAGE_SIZE = 64
# requests, queries in each, context, block size, selections
CASES = [
    (1, 8, 32768, 64, 16),
    (64, 1, 32768, 4, 512),
    (64, 4, 32768, 64, 64),
    (8, 8, 131072, 4, 512),
    (256, 4, 32768, 4, 512),
    (1, 8192, 32768, 64, 64),
    (4, 2048, 32768, 4, 512),
]


def main() -> None:
    print_header(
        "sparse_metadata",
        *("requests x queries", "context", "block", "selected"),
        *("kernelpkg", "FlashInfer", "fallback", "x FlashInfer", "x fallback"),
    )
    for case in CASES:
        compare(*case)


def compare(requests: int, queries: int, context: int, block_size: int, selections: int) -> None:
    ints = {"dtype": torch.int32, "device": "cuda"}
    tokens, group_size = requests * queries, min(queries, 8)
    merit = torch.rand(tokens, (context - queries) // block_size, device="cuda")
    selected = merit.topk(selections).indices.int()
    offsets = torch.arange(requests + 1, **ints) * queries
    seq_lens = torch.full((requests,), context - 1, **ints)
    table = torch.randperm(requests * context // PAGE_SIZE, **ints).view(requests, -1)
    inputs = selected, offsets, seq_lens, table
    token = torch.arange(tokens, **ints)
    peer_inputs = selected, table, token // queries, context - 1 - queries + token % queries

    ours = partial(
        sparse_metadata, *inputs, block_size=block_size, page_size=PAGE_SIZE, group_size=group_size
    )
    peer = partial(
        flashinfer_metadata,
        *peer_inputs,
        group_size=group_size,
        storage_page_size=PAGE_SIZE,
        max_seq_len_kv=context,
        sparse_block_size=block_size,
    )
    tables, (peer_blocks, _, peer_lens) = ours(), peer()
    groups, count = len(peer_lens), int(tables.counts[0])
    assert torch.equal(tables.kv_lens[:groups], peer_lens)
    assert torch.equal(tables.blocks[0, :count].sort()[0], peer_blocks[0, :count].sort()[0])

    sizes = block_size, PAGE_SIZE // block_size, group_size
    fallback = partial(sparse_fallback.sparse_metadata, *inputs, *sizes)
    fast, other, slow = measure([ours, peer, fallback], [()])
    shape = f"{requests} x {queries}", context, block_size, selections
    print_row(*shape, fast, other, slow, other.over(fast), slow.over(fast))
