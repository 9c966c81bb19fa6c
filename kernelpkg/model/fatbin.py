"""Read which GPUs a shared library has code for, from the fat binary that nvcc embeds in it."""

import struct
from typing import TYPE_CHECKING

from kernelpkg.errors import FormatError
from kernelpkg.model.arch import Arch

if TYPE_CHECKING:
    from kernelpkg.model.elf import Image

_START = struct.pack("<IHH", 0xBA55ED50, 1, 16)  # the magic, the version and the header's size
_ENTRY = struct.Struct("<H2xIQ12xI8xQ")  # kind, header's size, payload's size, arch, flags
_CUBIN = 2
_SUFFIXES = {1 << 20: "a", 1 << 21: "f"}  # by their flags


def embedded_archs(image: "Image") -> set[Arch] | None:
    """Return the archs of the cubins in the library's first fat binary, or None if it has none."""
    if (start := image.find(_START)) < 0:
        return None
    archs = set()
    try:
        at = start + 16
        end = at + struct.unpack_from("<Q", image, start + 8)[0]
        while at < end:
            kind, header, payload, number, flags = _ENTRY.unpack_from(image, at)
            if kind == _CUBIN:
                suffix = next((name for flag, name in _SUFFIXES.items() if flags & flag), "")
                archs.add(Arch(number // 10, number % 10, suffix))
            at += max(header + payload, _ENTRY.size)
    except (struct.error, OverflowError):
        raise FormatError("its GPU code is cut short or damaged") from None
    return archs
