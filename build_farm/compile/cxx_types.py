"""Find the C++ type of each kernel's parameters in debugging information. No I/O.

Nothing else that both nvcc and NVRTC write tells a struct's fields or what a pointer points to.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from build_farm.compile.dwarf import Entry, offset_in, read_entries
from build_farm.compile.mangling import with_cast
from kernelpkg.model.signature import DTYPES

# DWARF's numbers for tags, attributes and encodings.
_ARRAY, _ENUM, _PARAMETER, _MEMBER, _UNION, _BASE_CLASS = 0x01, 0x04, 0x05, 0x0D, 0x17, 0x1C
_NUMBER, _FUNCTION, _VARIABLE = 0x24, 0x2E, 0x34
_STRUCTS, _POINTERS, _ALIASES = (0x02, 0x13), (0x0F, 0x10, 0x42), (0x16, 0x26, 0x35, 0x37)
_NAME, _SIZE, _BIT_OFFSET, _BITS, _LAST, _COUNT = 0x03, 0x0B, 0x0C, 0x0D, 0x2F, 0x37
_OFFSET, _DECLARED_ONLY, _ENCODING, _TYPE, _FIRST_BIT = 0x38, 0x3C, 0x3E, 0x49, 0x6B
_VALUE = 0x1C
_SYMBOLS = (0x2007, 0x6E)
_LETTERS = {4: "f", 5: "i", 6: "i", 7: "u", 8: "u"}
_BOOLEAN = 2

_POINTER_TO = "kernelpkg_pointer_to_"
ENUM = "enum "  # how an enum's spelling starts
ANYTHING = "anything"  # what a void* or a char* points to
# Structs of CUDA, CUTLASS and torch that hold a value as unsigned bits, with its type and size.
_WRAPPERS = {
    r"__half(_raw)?|half_t|Half": ("f16", 2),
    r"__nv_bfloat16(_raw)?|bfloat16_t|BFloat16": ("bf16", 2),
    r"__half2_raw": ("f16", 2),
    r"__nv_bfloat162_raw": ("bf16", 2),
    r"__nv_fp8(x\d)?_e4m3|float_e4m3_t|Float8_e4m3fn": ("e4m3", 1),
    r"__nv_fp8(x\d)?_e5m2|float_e5m2_t|Float8_e5m2": ("e5m2", 1),
    r"tfloat32_t": ("f32", 4),
    r"CUtensorMap(_st)?": ("tensor_map", 128),
    r"__nv_fp\d\w+|float_u?e\dm\d\w+|Float\d_e\w+": ("other", 1),
}
_PACKED_ARRAY = re.compile(r"Array<(?:\w+::)*(.+),[^,]+, ?(?:false|\(bool\)0) ?>")  # CUTLASS's


class CxxType(NamedTuple):
    """A parameter or a member, as it was compiled.

    `kind` is a key of `TYPE_CODES` or `DTYPES`, or "struct", "union", "array" or "other".
    """

    kind: str
    size: int
    spelling: str
    members: "tuple[CxxType, ...]" = ()  # an array has one, which it repeats
    points_to: str = ""  # `ANYTHING`, or the key of `DTYPES` of which the pointee is made
    is_packed: bool = False  # the pointee is a struct, a vector or an enum of those
    name: str = ""
    offset: int = 0

    @staticmethod
    def from_json(row: Any) -> "CxxType":
        found = CxxType(*row)
        return found._replace(members=tuple(map(CxxType.from_json, found.members)))

    def parts(self) -> Iterator["CxxType"]:
        """Yield the members, or each element of an array."""
        if self.kind != "array":
            yield from self.members
        elif (element := self.members[0]).size:
            for index, offset in enumerate(range(0, self.size, element.size)):
                yield element._replace(name=f"_{index}", offset=offset)


def read_types(ptx: str) -> dict[str, list[CxxType]]:
    """Return each kernel's parameters by its symbol, or nothing if they cannot be read."""
    kernels = set(re.findall(r"\.entry\s+([\w$]+)", ptx))
    try:
        entries = read_entries(ptx)
        types = _Types(entries)
        found = {}
        for entry in entries.values():
            name = entry.attributes.get(_NAME, "")
            if entry.tag == _VARIABLE and name.startswith(_POINTER_TO):
                found[name.removeprefix(_POINTER_TO)] = types.parameters(entry)
            elif entry.tag == _FUNCTION and _DECLARED_ONLY not in entry.attributes:
                for symbol in kernels.intersection(map(entry.attributes.get, _SYMBOLS)):
                    found.setdefault(symbol, types.parameters(entry))
        return found
    except (ValueError, LookupError, RecursionError):
        return {}


def pointers_to(symbols: Iterable[str]) -> str:
    """Return preprocessed C++ from which `read_types` gets all of these kernels' parameters.

    A kernel's own description lacks a large or a __grid_constant__ parameter that it does not use.
    That of a pointer to it has them all, but not their names.
    """
    return "".join(
        f"\n__attribute__((device)) decltype(+{name}) {_POINTER_TO}{symbol} = 0;\n"
        for symbol in symbols
        if "{" not in (name := with_cast(symbol))  # a lambda has no name
    )


class _Types:
    def __init__(self, entries: Mapping[int, Entry]) -> None:
        self._entries = entries
        self._known: dict[tuple[int | None, bool], CxxType] = {}

    def parameters(self, entry: Entry) -> list[CxxType]:
        """Return the parameters of a function, or of the one that a variable points to."""
        while entry.tag in (_VARIABLE, *_POINTERS, *_ALIASES):
            entry = self._entries[entry.attributes[_TYPE]]
        return [self.variable(child) for child in entry.children if child.tag == _PARAMETER]

    def variable(self, entry: Entry, follows: bool = True) -> CxxType:
        """Return a parameter or a member. `follows` is whether to look behind its pointers."""
        given = entry.attributes
        name = given.get(_NAME, "")
        is_base = entry.tag == _BASE_CLASS or name.startswith("__b_")  # as nvcc's front end has it
        found = self._type_of(entry, follows)._replace(
            name="" if is_base else name,
            offset=offset_in(given.get(_OFFSET, 0)),
        )
        if name.startswith("__vptr"):  # only the GPU knows its value
            return CxxType("other", found.size, "virtual functions", name=name, offset=found.offset)
        if _BITS not in given:
            return found
        from_the_top = (found.offset + found.size) * 8 - given.get(_BIT_OFFSET, 0) - given[_BITS]
        first = given.get(_FIRST_BIT, from_the_top)
        size = (first % 8 + given[_BITS] + 7) // 8
        return CxxType("other", size, "bit field", name=found.name, offset=first // 8)

    def _type_of(self, entry: Entry, follows: bool) -> CxxType:
        key = entry.attributes.get(_TYPE), follows
        if key not in self._known:
            named = None if key[0] is None else self._entries[key[0]]
            self._known[key] = self._read(named, follows) if named else CxxType("other", 0, "void")
        return self._known[key]

    def _read(self, entry: Entry, follows: bool) -> CxxType:
        given = entry.attributes
        name, size = given.get(_NAME, ""), given.get(_SIZE, 0)
        if entry.tag in _ALIASES:
            return self._type_of(entry, follows)
        if entry.tag in _POINTERS:
            return (
                _pointer(self._type_of(entry, False)) if follows else CxxType("ptr", 8, "pointer")
            )
        if entry.tag == _ENUM:
            return _enum(name, size, [child.attributes.get(_VALUE, 0) for child in entry.children])
        if entry.tag == _NUMBER:
            kind = f"{_LETTERS.get(given[_ENCODING])}{size * 8}"
            kind = "bool" if given[_ENCODING] == _BOOLEAN else kind if kind in DTYPES else "other"
            return CxxType(kind, size, name)
        if entry.tag == _ARRAY:
            found = self._type_of(entry, follows)
            for bounds in (child.attributes for child in reversed(entry.children)):
                found = _array(found, bounds.get(_COUNT, bounds.get(_LAST, -1) + 1))
            return found
        if entry.tag in (*_STRUCTS, _UNION):
            found = self._struct(entry, follows)
            # No namespace is recorded, so its members must tell a wrapper from a namesake.
            holds_bits = all(kind[0] == "u" or kind == "struct" for kind in _kinds_in(found))
            return (holds_bits and _wrapper(name, size)) or found
        return CxxType("other", size, name or "unknown type")

    def _struct(self, entry: Entry, follows: bool) -> CxxType:
        """Return a struct or a union. A struct takes in the members of its bases."""
        members: list[CxxType] = []
        for child in entry.children:
            if child.tag in (_MEMBER, _BASE_CLASS) and _DECLARED_ONLY not in child.attributes:
                member = self.variable(child, follows)
                if entry.tag != _UNION and member.kind == "struct" and not member.name:
                    members += (m._replace(offset=member.offset + m.offset) for m in member.members)
                else:
                    members.append(member)
        kind = "union" if entry.tag == _UNION else "struct"
        members.sort(key=lambda member: member.offset)
        given = entry.attributes
        return CxxType(kind, given.get(_SIZE, 0), given.get(_NAME, kind), tuple(members))


def _enum(name: str, size: int, values: list[int]) -> CxxType:
    """Return an enum as an integer that holds its values. Its own sign is not recorded."""
    fits_signed = max(values, default=0) < 2 ** (size * 8 - 1)
    is_signed = min(values, default=0) < 0 or (size >= 4 and fits_signed)
    return CxxType(f"{'i' if is_signed else 'u'}{size * 8}", size, f"{ENUM}{name}")


def _wrapper(name: str, size: int) -> CxxType | None:
    """Return what a struct means, if it only stores that as integers."""
    if packed := _PACKED_ARRAY.fullmatch(name):
        element = _wrapper(packed[1], 0)
        if element is None or element.kind not in DTYPES or not size:
            return CxxType("other", size, name)
        return _array(element, size // element.size)._replace(spelling=name)
    for pattern, (kind, each) in _WRAPPERS.items():
        if re.fullmatch(pattern, name):
            is_vector = bool(re.search(r"x\d_|2_raw", name))
            if is_vector and size:
                return _array(CxxType(kind, each, name), size // each)._replace(spelling=name)
            if size in (0, each):  # 0 if it is only declared
                return CxxType(kind, each, name)
    return None


def _array(element: CxxType, count: int) -> CxxType:
    return CxxType("array", element.size * count, f"{element.spelling}[{count}]", (element,))


def _pointer(pointee: CxxType) -> CxxType:
    kinds = _kinds_in(pointee)
    if pointee.spelling in ("void", "char"):
        points_to = ANYTHING
    else:
        points_to = min(kinds) if len(kinds) == 1 and kinds <= DTYPES.keys() else ""
    is_packed = bool(pointee.members) or pointee.spelling.startswith(ENUM)
    return CxxType("ptr", 8, f"{pointee.spelling}*", (), points_to, is_packed)


def _kinds_in(found: CxxType) -> set[str]:
    return set().union(*map(_kinds_in, found.members)) or {found.kind}
