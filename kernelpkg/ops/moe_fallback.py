"""Routing, dispatch and combine in torch. None reads a value back, so a graph can capture them."""

import torch
from torch import Tensor

from kernelpkg.ops.topk_fallback import best_columns


def route(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    scores = scores_of(logits, sigmoid)
    merit = logits.float() if bias is None else scores + bias.float()
    if top_groups == groups:
        experts = best_columns(merit, k)
    else:
        size = logits.shape[1] // groups
        grouped = torch.unflatten(merit, 1, (groups, size))
        worth = grouped.amax(2) if bias is None or size == 1 else _sum_of_best_two(grouped)
        kept = best_columns(worth, top_groups).sort().values
        within = torch.arange(size, device=logits.device)
        allowed = within.add(kept[..., None], alpha=size).flatten(1)
        experts = allowed.gather(1, best_columns(merit.gather(1, allowed), k))
    return weights_of(scores, experts, renormalize, scale), experts.int().contiguous()


def scores_of(logits: Tensor, sigmoid: bool) -> Tensor:
    return logits.float().sigmoid() if sigmoid else logits.float().softmax(1)


def weights_of(scores: Tensor, experts: Tensor, renormalize: bool, scale: float) -> Tensor:
    weights = scores.gather(1, experts)
    if renormalize:
        total = weights.sum(1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
    return weights * scale


def _sum_of_best_two(grouped: Tensor) -> Tensor:
    return grouped.topk(2, sorted=False).values.sum(2)


def dispatch(x: Tensor, experts: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    dropped = (experts < 0) | (experts >= num_experts)
    ordered, order = experts.masked_fill(dropped, num_experts).flatten().sort(stable=True)
    every_expert = torch.arange(num_experts + 1, dtype=torch.int32, device=x.device)
    offsets = torch.searchsorted(ordered, every_expert, out_int32=True)
    rows = torch.arange(order.shape[0], dtype=torch.int32, device=x.device)
    slots = rows.scatter(0, order, rows).view(experts.shape)
    tokens = x.index_select(0, order // experts.shape[1])
    return tokens, offsets, torch.where(dropped, ~slots, slots)


def combine(y: Tensor, slots: Tensor, weights: Tensor) -> Tensor:
    wide = torch.promote_types(y.dtype, torch.float32)
    total = y.new_zeros((slots.shape[0], y.shape[1]), dtype=wide)
    if y.shape[0] > 0:
        rows = slots.clamp(0, y.shape[0] - 1)
        skipped = (rows != slots)[..., None]
        weights = weights[..., None].masked_fill(skipped, 0)
        for choice in range(slots.shape[1]):  # one at a time, to need 1/k of the memory
            picked = y.index_select(0, rows[:, choice]).masked_fill_(skipped[:, choice], 0)
            total.addcmul_(picked, weights[:, choice])
    return total.to(y.dtype)
