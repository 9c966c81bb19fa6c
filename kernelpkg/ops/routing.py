"""Which experts each token goes to, and with what weight."""

from typing import Literal

import torch
from torch import Tensor

from kernelpkg.errors import InputError
from kernelpkg.ops import moe_fallback
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.tensors import FORMAT_NUMBERS, WARP, ceil_div, check_tensor, wants_gradient

TOKENS_PER_BLOCK = 4
# The kernel for each number of experts, counted in steps of 64.
KERNELS = [f"route_{size}" for size in (64, 128, 256, 256, 384, 384, 512, 512)]
MAX_EXPERTS = 64 * len(KERNELS)


def moe_route(
    logits: Tensor,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Each token's float32 weights and int32 experts, both (tokens, k), best expert first.

    `bias` is added to the scores to choose experts, but not to weigh them. With `top_groups`, only
    experts in that many of the `groups` can be chosen. A group counts for its best score or, given
    a bias, for the sum of its best two. Ties go to the lower group and the lower expert.
    """
    if logits.ndim != 2:
        raise InputError(f"logits must be (tokens, experts), not of shape {tuple(logits.shape)}")
    experts = logits.shape[1]
    top_groups = groups if top_groups is None else top_groups
    if scoring not in ("softmax", "sigmoid"):
        raise InputError(f"scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    if not 1 <= top_groups <= groups or experts % groups != 0:
        raise InputError(f"cannot keep {top_groups} of {groups} equal groups of {experts} experts")
    if not 1 <= k <= experts // groups * top_groups:
        raise InputError(f"cannot choose {k} of {experts // groups * top_groups} eligible experts")
    if bias is not None:
        check_tensor("bias", bias, 1, logits.device)
        if bias.shape[0] != experts:
            raise InputError(f"bias has {bias.shape[0]} entries for {experts} experts")
        bias = bias.detach() if bias.requires_grad else bias
    sigmoid = scoring == "sigmoid"
    if wants_gradient(logits):
        chosen = _op(logits.detach(), bias, k, groups, top_groups, sigmoid, False, 1.0)[1]
        scores = moe_fallback.scores_of(logits, sigmoid)
        return moe_fallback.weights_of(scores, chosen.long(), renormalize, scale), chosen
    return _op(logits, bias, k, groups, top_groups, sigmoid, renormalize, scale)


def _fast(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    options = k, groups, top_groups, sigmoid, renormalize, scale
    formats = (
        FORMAT_NUMBERS.get(logits.dtype),
        0 if bias is None else FORMAT_NUMBERS.get(bias.dtype),
    )
    if tokens == 0 or experts > MAX_EXPERTS or k > WARP or groups > WARP or None in formats:
        return moe_fallback.route(logits, bias, *options)
    weights, chosen = _shapes(logits, bias, k)
    bias = None if bias is None else bias.contiguous()
    kernel = _op.kernel(KERNELS[(experts - 1) // 64], logits.get_device()).overlapping
    kernel[ceil_div(tokens, TOKENS_PER_BLOCK), TOKENS_PER_BLOCK * WARP](
        logits.contiguous(), bias, weights, chosen, *formats, tokens, experts, *options
    )
    return weights, chosen


def _shapes(logits: Tensor, bias: Tensor | None, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


_op = Builtin("moe", "moe_route", fast=_fast, fallback=moe_fallback.route, shapes=_shapes)
