"""Top-k as it runs until its module is ready, beside `torch.topk`."""

import itertools
from unittest.mock import patch

import torch

from benchmarks.ops.timing import COLUMNS, INPUT_SETS, measure, print_header, print_row
from kernelpkg.ops import topk_fallback


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        title = f"top_k's fallback, {dtype}, {COLUMNS} columns"
        print_header(title, "rows", "k", "torch.topk", "fallback", "of torch", "from torch 2.12 on")
        for rows, k in itertools.product((1, 8, 64, 256), (8, 64, 1024)):
            inputs = [
                (torch.randn(rows, COLUMNS, device="cuda", dtype=dtype), k)
                for _ in range(INPUT_SETS)
            ]
            assert torch.equal(topk_fallback.top_k(*inputs[0])[0], torch.topk(*inputs[0])[0])
            calls = topk_fallback.top_k, torch.topk
            fallback, plain = measure(calls, inputs)
            with patch.object(topk_fallback, "KEEPS_COLUMN_ORDER", False):
                general, again = measure(calls, inputs)
            print_row(rows, k, plain, fallback, fallback.over(plain), general.over(again))
