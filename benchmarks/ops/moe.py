"""Dispatch and combine beside a copy."""

from functools import partial

import torch

from benchmarks.ops.timing import INPUT_SETS, copy_bandwidth, measure, print_header, print_row
from kernelpkg.ops import moe_combine, moe_dispatch, moe_route

LAYERS = [(7168, 256, 8), (4096, 8, 2), (2048, 512, 10)]  # hidden, experts, k
TOKENS = 8192


def main() -> None:
    bandwidth = copy_bandwidth()
    print_header(
        f"{TOKENS} tokens of bfloat16; a copy moves {bandwidth / 1e6:.2f} TB/s",
        *("hidden", "experts", "k", "dispatch", "% of copy", "combine", "% of copy"),
    )
    for layer in LAYERS:
        compare_with_copy(*layer, bandwidth)


def compare_with_copy(hidden: int, experts: int, k: int, bandwidth: float) -> None:
    weights, chosen = moe_route(torch.randn(TOKENS, experts, device="cuda"), k)
    xs = [torch.randn(TOKENS, hidden, device="cuda").bfloat16() for _ in range(INPUT_SETS)]
    y, _, slots = moe_dispatch(xs[0], chosen, experts)
    copy_time = (xs[0].nbytes + y.nbytes) / bandwidth
    cells: list[object] = []
    for time in (
        *measure([partial(moe_dispatch, experts=chosen, num_experts=experts)], [(x,) for x in xs]),
        *measure([moe_combine], [(rows, slots, weights) for rows in (y, y.clone())]),
    ):
        cells += time, " / ".join(f"{100 * copy_time / t:.0f}" for t in time)
    print_row(hidden, experts, k, *cells)
