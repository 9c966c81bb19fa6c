"""Routing beside its fallback and FlashInfer's."""

import itertools

import torch
from flashinfer.fused_moe import fused_topk_deepseek
from torch import Tensor

from benchmarks.ops.timing import INPUT_SETS, measure, print_header, print_row
from kernelpkg.ops import moe_fallback, moe_route

K, SCALE = 8, 2.5
ROUTERS = [(256, 8, 4), (384, 1, 1)]  # experts, groups, top groups: DeepSeek-V3 and Kimi K2


def main() -> None:
    print_header(
        "moe_route, sigmoid with a bias, float32",
        *("experts", "groups", "tokens", "kernelpkg", "FlashInfer", "fallback"),
        *("x FlashInfer", "x fallback"),
    )
    for router, tokens in itertools.product(ROUTERS, (1, 64, 1024, 8192)):
        compare_routing(*router, tokens)


def compare_routing(experts: int, groups: int, top_groups: int, tokens: int) -> None:
    bias = torch.randn(experts, device="cuda") / 9
    inputs = [(torch.randn(tokens, experts, device="cuda"),) for _ in range(INPUT_SETS)]

    def ours(logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe_route(
            logits,
            K,
            scoring="sigmoid",
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            scale=SCALE,
        )

    def peer(logits: Tensor) -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(tokens, K)
        chosen = torch.empty_like(weights, dtype=torch.int32)
        # Without groups, its check refuses any k above 1, though its kernel takes up to 8.
        fused_topk_deepseek(
            logits, bias, groups, top_groups, K, SCALE, weights, chosen, skip_check=groups == 1
        )
        return weights, chosen

    def fallback(logits: Tensor) -> tuple[Tensor, Tensor]:
        return moe_fallback.route(logits, bias, K, groups, top_groups, True, True, SCALE)

    # FlashInfer's sigmoid rounds differently, which can swap experts that nearly tie.
    assert (ours(*inputs[0])[1] == peer(*inputs[0])[1]).float().mean() > 0.99
    fast, other, slow = measure([ours, peer, fallback], inputs)
    print_row(experts, groups, tokens, fast, other, slow, other.over(fast), slow.over(fast))
