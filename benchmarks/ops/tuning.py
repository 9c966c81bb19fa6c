"""The tuned top-k beside every variant, timed afresh, for each batch size from 1 to 64."""

import time
from functools import partial

import torch

from benchmarks.ops.logits import COLUMNS
from benchmarks.ops.timing import print_header, print_row
from kernelpkg.ops import top_k, topk, topk_plan, tune_top_k
from kernelpkg.runtime.timing import time_cold

K = 50
BUCKETS = range(1, 65)


def main() -> None:
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        tuned = tune_top_k(BUCKETS, columns=COLUMNS, k=K)
        seconds.append(time.perf_counter() - start)
    print_header(
        f"tune_top_k, float32, k = {K}, cold L2: {seconds[0]:.3f} s, and again {seconds[1]:.3f} s",
        *("rows", "tuned", "default", "best", "tuned / best", "tuned / default"),
    )
    x = torch.randn(max(BUCKETS), COLUMNS, device="cuda")
    ratios = []
    for rows in BUCKETS:
        shape = topk_plan.Shape(x.dtype, rows, COLUMNS, K)
        default, *others = topk_plan.variants(topk.describe_gpu(0), shape)
        runs = {str(v): partial(topk.launch, x[:rows], K, v) for v in (default, *others)}
        times = time_cold(runs | {tuned[rows]: partial(top_k, x[:rows], K)}, 0)
        best = min(times, key=times.__getitem__)
        ratios.append((times[tuned[rows]] / times[best], times[tuned[rows]] / times[str(default)]))
        cells = (f"{name}: {times[name]:.1f}" for name in (tuned[rows], str(default), best))
        print_row(rows, *cells, *(f"{ratio:.3f}" for ratio in ratios[-1]))
    print_row("worst", "", "", "", *(f"{max(column):.3f}" for column in zip(*ratios, strict=True)))
