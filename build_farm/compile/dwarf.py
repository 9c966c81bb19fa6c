"""Read the tree of debugging entries from PTX that was compiled with -G. No I/O.

PTX holds DWARF as lists of numbers in its text, where readers of ELF files cannot get at it.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_SECTION = r"\.section\s+\.debug_%s\s*\{(.*?)\}"
_DATA = re.compile(r"\.b(8|16|32|64)\s+([^\n/]+)")
# By DWARF's number for each form of value: its size, or the size of the length that starts it.
_FIXED = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x0E: 4, 0x17: 4, 0x19: 0, 0x20: 8}
_REFERENCES = {0x11: 1, 0x12: 2, 0x13: 4, 0x14: 8}
_BLOCKS = {0x03: 2, 0x04: 4, 0x0A: 1}
_STRING, _SIGNED, _UNSIGNED, _ADDRESS_IN_SECTION = 0x08, 0x0D, 0x0F, 0x10
_VARIABLE_BLOCKS = (0x09, 0x18)


class Entry(NamedTuple):
    """A type, function or the like. An attribute that names another entry holds its offset."""

    tag: int
    attributes: dict[int, Any]
    children: list["Entry"]


class _Shape(NamedTuple):
    tag: int
    has_children: bool
    forms: list[tuple[int, int]]


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def take(self, size: int) -> bytes:
        self.at += size
        return self.data[self.at - size : self.at]

    def fixed(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def variable(self, is_signed: bool = False) -> int:
        """Read a LEB128 number."""
        value = shift = 0
        while True:
            byte = self.data[self.at]
            value, shift, self.at = value | (byte & 0x7F) << shift, shift + 7, self.at + 1
            if byte < 0x80:
                return value - (1 << shift) if is_signed and byte & 0x40 else value


def read_entries(ptx: str) -> dict[int, Entry]:
    """Return every entry by its offset. Raise ValueError or LookupError on what it cannot read."""
    shapes = dict(_shapes(_Reader(_section(ptx, "abbrev"))))
    reader = _Reader(_section(ptx, "info"))
    entries: dict[int, Entry] = {}
    while (start := reader.at) < len(reader.data):
        end = reader.fixed(4) + reader.at
        if (version := reader.fixed(2)) > 4:
            raise ValueError(f"DWARF {version} is unknown")
        reader.take(5)
        parents = [Entry(0, {}, [])]
        while (offset := reader.at) < end:
            if not (code := reader.variable()):
                del parents[max(len(parents) - 1, 1) :]
                continue
            tag, has_children, forms = shapes[code]
            values = {name: _value(reader, form, start, version) for name, form in forms}
            entries[offset] = entry = Entry(tag, values, [])
            parents[-1].children.append(entry)
            if has_children:
                parents.append(entry)
    return entries


def offset_in(location: int | bytes) -> int:
    """Return a member's offset: a number, or an expression that adds one."""
    return location if isinstance(location, int) else _Reader(location[1:]).variable()


def _section(ptx: str, name: str) -> bytes:
    """Return a section's bytes, with zeros for the labels that the assembler would fill in."""
    data = bytearray()
    for text in re.findall(_SECTION % name, ptx, re.S):
        for bits, items in _DATA.findall(text):
            size = int(bits) // 8
            for item in map(str.strip, items.split(",")):
                number = int(item, 0) if item[0] in "-0123456789" else 0
                data += (number % 256**size).to_bytes(size, "little")
    return bytes(data)


def _shapes(reader: _Reader) -> Iterator[tuple[int, _Shape]]:
    while reader.at < len(reader.data) and (code := reader.variable()):
        tag, has_children = reader.variable(), bool(reader.fixed(1))
        forms = list(iter(lambda: (reader.variable(), reader.variable()), (0, 0)))
        yield code, _Shape(tag, has_children, forms)


def _value(reader: _Reader, form: int, unit_start: int, version: int) -> int | str | bytes:
    if form in _FIXED:
        return reader.fixed(_FIXED[form])
    if form in _REFERENCES:
        return unit_start + reader.fixed(_REFERENCES[form])
    if form == _STRING:
        return reader.take(reader.data.index(0, reader.at) + 1 - reader.at)[:-1].decode(
            "utf-8", "replace"
        )
    if form in (_SIGNED, _UNSIGNED):
        return reader.variable(form == _SIGNED)
    if form == _ADDRESS_IN_SECTION:
        return reader.fixed(8 if version == 2 else 4)
    if form in _VARIABLE_BLOCKS:
        return reader.take(reader.variable())
    return reader.take(reader.fixed(_BLOCKS[form]))
