"""Write a kernel's arguments as the bytes that it reads. None of this needs a GPU."""

import math
import struct
from typing import NamedTuple

from kernelpkg.model.signature import TYPE_CODES, Signature, layout_of

_SLOT = 8  # each argument starts at a multiple of this
_F32 = struct.Struct("<f")
_BF16_DIGITS = 8
_BF16_LEAST_EXPONENT = -125  # as frexp gives it; smaller numbers have fewer digits


class Packing(NamedTuple):
    """Where a signature's arguments lie in a launch's memory."""

    starts: tuple[int, ...]  # of each argument
    leaves: tuple[tuple[int, str], ...]  # the offset and code of all that is no struct
    size: int

    @property
    def format(self) -> str:
        """The `struct` format, which takes a value for each leaf and refuses one too large."""
        text = "="
        for offset, code in (*self.leaves, (self.size, "")):
            text += f"{offset - struct.calcsize(text)}x{code}"
        return text


def packing_of(signature: Signature) -> Packing:
    starts, size = [], 0
    leaves: list[tuple[int, str]] = []
    for layout in map(layout_of, signature):
        starts.append(size)
        leaves += [(size + offset, TYPE_CODES[leaf.type]) for offset, leaf in layout.leaves]
        size += layout.size + -layout.size % _SLOT
    return Packing(tuple(starts), tuple(leaves), size)


def bf16_bits(number: float) -> int:
    """Return the nearest bfloat16, with ties to even. Raise OverflowError if that is infinite."""
    if math.isfinite(number):
        unit = max(math.frexp(number)[1], _BF16_LEAST_EXPONENT) - _BF16_DIGITS
        number = math.copysign(math.ldexp(round(math.ldexp(number, -unit)), unit), number)
    return int.from_bytes(_F32.pack(number)[2:], "little")
