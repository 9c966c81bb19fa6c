"""Write a shared library with no code, whose only job is to need other libraries."""

import struct
from collections.abc import Sequence

_HEADER, _SEGMENT, _SYMBOL, _TAG = 64, 56, 24, 16  # the sizes of ELF's records
_SEGMENTS = 3
_ET_DYN = 3
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK = 1, 2, 0x6474E551
_READ_WRITE = 6
_DT_NULL, _DT_NEEDED, _DT_HASH, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SYMENT = (
    0,
    1,
    4,
    5,
    6,
    10,
    11,
)
_DT_RPATH = 15
_LARGEST_PAGE = 1 << 16


def needing(like: bytes, sonames: Sequence[bytes], folders: Sequence[bytes]) -> bytes:
    """Return a library that needs `sonames`, and has the dynamic linker look in `folders` first.

    `like` is the start of any library for this CPU.
    """
    strings, tags = b"\0", []
    for tag, text in (*((_DT_NEEDED, name) for name in sonames), (_DT_RPATH, b":".join(folders))):
        tags.append((tag, len(strings)))
        strings += text + b"\0"
    symbols_at = _HEADER + _SEGMENTS * _SEGMENT
    hash_at = symbols_at + _SYMBOL
    no_symbols = bytes(_SYMBOL) + struct.pack("<4I", 1, 1, 0, 0)  # and their empty hash table
    dynamic_at = symbols_at + len(no_symbols)
    tags += (_DT_HASH, hash_at), (_DT_SYMTAB, symbols_at), (_DT_SYMENT, _SYMBOL)
    tags.append((_DT_STRSZ, len(strings)))
    strings_at = dynamic_at + (len(tags) + 2) * _TAG
    tags += (_DT_STRTAB, strings_at), (_DT_NULL, 0)

    def segment(kind: int, start: int, size: int, alignment: int) -> bytes:
        return struct.pack("<2I6Q", kind, _READ_WRITE, start, start, start, size, size, alignment)

    machine, flags = struct.unpack_from("<H28xI", like, 18)
    layout = _HEADER, _SEGMENT, _SEGMENTS, 0, 0, 0
    return b"".join(
        (
            like[:16],
            struct.pack("<2HI3QI6H", _ET_DYN, machine, 1, 0, _HEADER, 0, flags, *layout),
            segment(_PT_LOAD, 0, strings_at + len(strings), _LARGEST_PAGE),
            segment(_PT_DYNAMIC, dynamic_at, len(tags) * _TAG, 8),
            segment(_PT_GNU_STACK, 0, 0, 16),  # without it, every stack would become executable
            no_symbols,
            *(struct.pack("<qQ", *tag) for tag in tags),
            strings,
        )
    )
