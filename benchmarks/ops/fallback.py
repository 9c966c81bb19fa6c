"""Top-k as it runs until its module is ready, beside `torch.topk`."""

from unittest.mock import patch

import torch

from benchmarks.ops.logits import COLUMNS, top_k_cases
from benchmarks.ops.timing import measure, print_header, print_row
from kernelpkg.ops import topk_fallback


def main() -> None:
    for dtype in (torch.float32, torch.bfloat16):
        title = f"top_k's fallback, {dtype}, {COLUMNS} columns"
        print_header(title, "rows", "k", "torch.topk", "fallback", "of torch", "from torch 2.12 on")
        for rows, k, inputs in top_k_cases(dtype):
            assert torch.equal(topk_fallback.top_k(*inputs[0])[0], torch.topk(*inputs[0])[0])
            calls = topk_fallback.top_k, torch.topk
            fallback, plain = measure(calls, inputs)
            with patch.object(topk_fallback, "KEEPS_COLUMN_ORDER", False):
                general, again = measure(calls, inputs)
            print_row(rows, k, plain, fallback, fallback.over(plain), general.over(again))
