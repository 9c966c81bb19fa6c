"""Sorted top-k of a vocabulary, beside FlashInfer and torch."""

from functools import partial

import flashinfer
import torch

from benchmarks.ops.logits import COLUMNS, top_k_cases
from benchmarks.ops.timing import copy_bandwidth, measure, print_header, print_row
from kernelpkg.ops import top_k


def main() -> None:
    bandwidth = copy_bandwidth()
    for dtype in (torch.float32, torch.bfloat16):
        print_header(
            f"top_k, {dtype}, {COLUMNS} columns; a copy moves {bandwidth / 1e6:.2f} TB/s",
            *("rows", "k", "kernelpkg", "FlashInfer", "torch.topk"),
            *("x FlashInfer", "x torch", "reads"),
        )
        for rows, k, inputs in top_k_cases(dtype):
            calls = top_k, partial(flashinfer.top_k, sorted=True), torch.topk
            assert all(torch.equal(call(*inputs[0])[0], top_k(*inputs[0])[0]) for call in calls)
            ours, peer, plain = measure(calls, inputs)
            reads = ours.graph * bandwidth / inputs[0][0].nbytes
            ratios = peer.over(ours), plain.over(ours), f"{reads:.2f}"
            print_row(rows, k, ours, peer, plain, *ratios)
