"""`kernelpkg.agree()`: switch on all ranks or on none.

Ranks that take different paths break ties differently, and then hang in a collective.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from kernelpkg.errors import InputError, KernelpkgError
from kernelpkg.runtime import torch_state
from kernelpkg.runtime.gate import gates
from kernelpkg.runtime.module import device_index
from kernelpkg.runtime.switch import builtin_switches

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# By a module's name, what each of a rank's gates has loaded: the sources' identity, or None.
Offer = Mapping[str, list[str | None]]

_RANKS_NAMED = 8


def agree(group: "ProcessGroup | None" = None) -> list[str]:
    """Put each module on its fast path if every rank has loaded the same sources, else on none.

    Every rank must call this, between steps and outside any CUDA graph capture. It returns the
    names of the modules that changed path on any rank, so that all can recapture their graphs.

    Args:
        group: The process group whose ranks must match. By default, all ranks.
    """
    if torch_state.capturing_stream() is not None:
        raise InputError("agree() was called in a CUDA graph capture", "call it before or after")
    for builtin in builtin_switches:
        with suppress(KernelpkgError):  # this rank offers nothing; using the op raises it again
            builtin.gate(device_index())
    own = list(gates)
    offer: dict[str, list[str | None]] = {}
    for gate in own:
        offer.setdefault(gate.name, []).append(gate.load())
    states = {(gate.name, gate.is_open) for gate in own}

    gathered = torch_state.gather((offer, states), group)
    offers = dict(zip(torch_state.ranks_of(group), (offer for offer, _ in gathered), strict=True))
    for gate in own:
        if reason := objection(gate.name, offers):
            gate.close(reason)
        else:
            gate.open()
    before = {state for _, states in gathered for state in states}
    return sorted({name for name, was_open in before if was_open == bool(objection(name, offers))})


def objection(name: str, offers: Mapping[int, Offer]) -> str | None:
    """Return why these ranks cannot all use a module's fast path, or None if they can."""
    loaded = {rank: list(dict.fromkeys(offer.get(name, []))) for rank, offer in offers.items()}
    first, reference = next(iter(loaded.items()))
    for fault, ranks in (
        ("had no switch for it", [r for r, ids in loaded.items() if not ids]),
        ("had not loaded it", [r for r, ids in loaded.items() if None in ids]),
        (f"had other sources than rank {first}", [r for r in loaded if loaded[r] != reference]),
    ):
        if ranks:
            named = ", ".join(map(str, ranks[:_RANKS_NAMED]))
            more = f" and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else ""
            return f"at the last agree(), rank{'s' * (len(ranks) > 1)} {named}{more} {fault}"
    return None
