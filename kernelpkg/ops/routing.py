"""Choose each token's experts, and their weights."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_compiling

from kernelpkg.errors import InputError
from kernelpkg.ops import moe_fallback
from kernelpkg.ops.builtin import Builtin
from kernelpkg.ops.tensors import (
    FORMAT_NUMBERS,
    WARP,
    allocator,
    ceil_div,
    check_tensor,
    wants_gradient,
)
from kernelpkg.runtime.fast_launch import Launch

TOKENS_PER_BLOCK = 4
KERNEL_SIZES = 64, 128, 256, 384, 512  # in experts
MAX_EXPERTS = KERNEL_SIZES[-1]
_MOST_REMEMBERED = 256

Route = Callable[[Tensor, Tensor | None, bool, float], tuple[Tensor, Tensor]]

# An eager call's time is all the host's. So a kind of call that has passed the checks skips them.
_routes: dict[object, Route] = {}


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
    """Return float32 weights and int32 experts, both (tokens, k). Ties go to the lower index.

    Args:
        logits: (tokens, experts).
        k: How many experts each token gets. They are returned best first.
        scoring: How logits become scores.
        bias: (experts), added to the scores to choose experts, but not to weigh them.
        groups: How many equal groups of adjacent experts there are.
        top_groups: Choose only from this many groups; by default, all. A group is ranked by its
            best score or, with a bias, by the sum of its best two.
        renormalize: Divide each token's weights by their sum.
        scale: Then multiply them by this.
    """
    kind = None
    if not is_compiling() and type(logits) is Tensor and not wants_gradient(logits):
        device = logits.get_device()
        of_bias = None if bias is None else (bias.get_device(), bias.shape, bias.dtype)
        kind = device, logits.shape, logits.dtype, of_bias, k, scoring, groups, top_groups
        if (route := _routes.get(kind)) and _op.switch.is_fast(device):
            return route(logits, bias, bool(renormalize), float(scale))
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
    routed = _op(logits, bias, k, groups, top_groups, sigmoid, bool(renormalize), float(scale))
    if kind and _op.switch.is_fast(device):
        _remember(kind, logits, bias, k, groups, top_groups, sigmoid)
    return routed


def _remember(
    kind: object,
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    groups: int,
    top_groups: int,
    sigmoid: bool,
) -> None:
    """Prepare all that later calls of this kind share, if the kernel takes them."""
    if (plan := _plan_for(logits, bias, k, groups)) is None:
        return
    kernel, sizes = plan
    fixed = (*sizes, top_groups, sigmoid)
    allocate = allocator(logits.device, (logits.shape[0], k), torch.float32, torch.int32)

    def route(
        logits: Tensor, bias: Tensor | None, renormalize: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        weights, chosen = routed = allocate()
        bias = None if bias is None else bias.contiguous()
        kernel(logits.contiguous(), bias, weights, chosen, *fixed, renormalize, scale)
        return routed

    if len(_routes) >= _MOST_REMEMBERED:
        _routes.clear()
    _routes[kind] = route


def _fast(
    logits: Tensor, bias: Tensor | None, k: int, groups: int, *options: Any
) -> tuple[Tensor, Tensor]:
    if (plan := _plan_for(logits, bias, k, groups)) is None:
        return moe_fallback.route(logits, bias, k, groups, *options)
    kernel, sizes = plan
    weights, chosen = _shapes(logits, bias, k)
    bias = None if bias is None else bias.contiguous()
    kernel(logits.contiguous(), bias, weights, chosen, *sizes, *options)
    return weights, chosen


def _plan_for(
    logits: Tensor, bias: Tensor | None, k: int, groups: int
) -> tuple[Launch, tuple[int, ...]] | None:
    bias_dtype = torch.float32 if bias is None else bias.dtype
    return _plan(logits.get_device(), logits.dtype, bias_dtype, *logits.shape, k, groups)


@functools.lru_cache(maxsize=_MOST_REMEMBERED)
def _plan(
    device: int,
    dtype: torch.dtype,
    bias_dtype: torch.dtype,
    tokens: int,
    experts: int,
    k: int,
    groups: int,
) -> tuple[Launch, tuple[int, ...]] | None:
    if not {dtype, bias_dtype} <= FORMAT_NUMBERS.keys():
        return None
    if tokens == 0 or experts > MAX_EXPERTS or k > WARP or groups > WARP:
        return None
    size = next(size for size in KERNEL_SIZES if experts <= size)
    kernel = _op.kernel(f"route_{size}", device).overlapping
    return (
        kernel[ceil_div(tokens, TOKENS_PER_BLOCK), TOKENS_PER_BLOCK * WARP],
        (FORMAT_NUMBERS[dtype], FORMAT_NUMBERS[bias_dtype], tokens, experts, k, groups),
    )


def _shapes(logits: Tensor, bias: Tensor | None, k: int, *_: object) -> tuple[Tensor, Tensor]:
    weights = logits.new_empty(logits.shape[0], k, dtype=torch.float32)
    return weights, torch.empty_like(weights, dtype=torch.int32)


_op = Builtin("moe", "moe_route", fast=_fast, fallback=moe_fallback.route, shapes=_shapes)
