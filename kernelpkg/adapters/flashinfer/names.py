"""Map FlashInfer's module names to kernelpkg's, and kernelpkg's to FlashInfer's generators."""

import re

from kernelpkg.errors import HostError, InputError
from kernelpkg.jit.adapter import name_below
from kernelpkg.model.arch import Arch

PREFIX = "flashinfer/"
DEFAULT = f"{PREFIX}default"
FUSED_MOE = f"{PREFIX}fused_moe"

# Each short name's generator, and the names that FlashInfer has had for what it generates.
_SHORT = {
    "topk": ("jit.topk.gen_topk_module", "topk"),
    "sparse_metadata": (
        "jit.gen_prims_ts_q_token_kv_block_sparse_metadata_module",
        "prims_ts_q_token_kv_block_sparse_metadata(_head_aware)?",
    ),
    "moe_routing": ("jit.dsv3_optimizations.gen_dsv3_fused_routing_module", "dsv3_fused_routing"),
    "fused_moe": ("jit.fused_moe.gen_cutlass_fused_moe_sm{}_module", "fused_moe_[0-9]+"),
}
SHORT_NAMES = tuple(_SHORT)

_MOE_BACKENDS = {89: 89, 90: 90, 100: 100, 103: 103, 107: 100, 110: 100, 120: 120, 121: 120}


class UnsupportedTarget(HostError, InputError):
    """FlashInfer has no such module for this target. `get` fails on it, and `build` skips it."""


def module_name(spec_name: str) -> str:
    for short, (_, pattern) in _SHORT.items():
        if re.fullmatch(pattern, spec_name):
            return PREFIX + short
    return name_below(PREFIX, spec_name)


def moe_backend(arch: Arch) -> int | None:
    """Return the number of the fused MoE that FlashInfer uses on this arch, or None."""
    return _MOE_BACKENDS.get(arch.major * 10 + arch.minor)


def generator_path(short: str, arch: Arch) -> str:
    """Return the import path of a short name's generator, below the package `flashinfer`."""
    backend = moe_backend(arch)
    if short == "fused_moe" and backend is None:
        raise UnsupportedTarget(f"FlashInfer has no fused MoE for {arch}", "it needs 8.9 or newer")
    return _SHORT[short][0].format(backend)
