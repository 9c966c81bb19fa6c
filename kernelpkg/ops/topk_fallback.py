"""Top-k in torch, with the kernel's order: NaN first, the zeros equal, ties to the lower column.

`torch.topk` leaves ties open, so it needs keys that have none; on a GPU a stable sort is faster
than that. Either way, long rows are first narrowed as the kernel narrows them. That takes some
twenty launches, so torch's own selection is used instead where its order is known.
"""

import math

import torch
from torch import Tensor

from kernelpkg.ops.tensors import FORMAT_NAMES

SORTED_WHOLE = 4096  # rows up to this long are simply sorted
SHORTEST_SEGMENT = 4
LONG_SEGMENT, MANY_NUMBERS = 32, 2**25  # with both, narrowing is faster than `torch.topk`
# In these releases, `topk` on an NVIDIA GPU takes equal numbers in the order of their columns, and
# sorts them stably from this k on. torch promises neither, so read its source and run the GPU tests
# before adding a release.
KEEPS_COLUMN_ORDER = bool(torch.version.cuda) and torch.__version__ < "2.12"
STABLE_FROM = 33


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    columns = x.shape[-1]
    segment = math.isqrt(columns // max(k, 1))
    is_large = segment >= LONG_SEGMENT and x.numel() >= MANY_NUMBERS
    if columns > SORTED_WHOLE and not is_large and _has_known_order(x):
        indices = (x + 0).topk(max(k, STABLE_FROM)).indices  # the sum has one zero and one NaN
        indices = indices[..., :k] if k < STABLE_FROM else indices
    elif columns <= SORTED_WHOLE or segment < SHORTEST_SEGMENT:
        indices = best_columns(x, k)
    else:
        candidates = _candidates(x, k, segment)
        indices = candidates.gather(-1, best_columns(x.gather(-1, candidates), k))
    return x.gather(-1, indices).contiguous(), indices.contiguous()


def best_columns(x: Tensor, k: int) -> Tensor:
    """Return the columns of each row's k largest numbers, best first."""
    if x.is_floating_point():  # a radix sort would put a NaN with its sign bit set last
        x = x.nan_to_num(math.nan, math.inf, -math.inf)
    if x.is_cuda or x.shape[-1] <= SORTED_WHOLE or x.dtype not in FORMAT_NAMES:
        return x.sort(dim=-1, descending=True, stable=True).indices[..., :k]
    bits = x.float().view(torch.int32)
    ordered = torch.where(bits < 0, -(2**31) - bits, bits)
    earlier_first = torch.arange(x.shape[-1], 0, -1, device=x.device)
    return earlier_first.add(ordered, alpha=2**32).topk(k).indices


def _has_known_order(x: Tensor) -> bool:
    return KEEPS_COLUMN_ORDER and x.is_cuda and x.dtype in FORMAT_NAMES


def _candidates(x: Tensor, k: int, segment: int) -> Tensor:
    """Return, sorted, the columns of the k segments with the largest maxima and of the tail."""
    columns = x.shape[-1]
    whole = columns - columns % segment
    maxima = torch.unflatten(x[..., :whole], -1, (whole // segment, segment)).amax(-1)
    chosen = best_columns(maxima, k).sort().values
    within = torch.arange(segment, device=x.device)
    rest = torch.arange(whole, columns, device=x.device).expand(*x.shape[:-1], -1)
    return torch.cat([within.add(chosen[..., None], alpha=segment).flatten(-2), rest], -1)
