"""Compare a declared parameter with its C++ type, and declare a C++ type. No I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from build_farm.compile.cxx_types import ANYTHING, ENUM, CxxType
from kernelpkg.errors import InputError
from kernelpkg.model.signature import TYPE_CODES, Param, layout_of, parse_param

SAME_BITS = ({"i32", "u32"}, {"i64", "u64"})
_INTEGERS = {f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)}
_ALIGNMENTS = [2**power for power in range(1, 15)]

_Bytes = Mapping[int, tuple[int, Param]]  # for each byte, the field that holds it and its offset


class UndeclarableError(Exception):
    """No type of a manifest means this C++ type."""


def difference(declared: Param, compiled: CxxType) -> str | None:
    """Return how `declared` means something else than `compiled`, or None if it does not.

    Fields are compared by their offsets, so they may be grouped otherwise than in C++.
    """
    size, _, leaves = layout_of(declared)
    held = {at + n: (at, leaf) for at, leaf in leaves for n in range(layout_of(leaf).size)}
    if size == compiled.size:
        return _difference(held, compiled, 0, declared.name, 1)
    return (
        f"{declared}, which takes {size} bytes, "
        f"and was compiled with {compiled.spelling}, which takes {compiled.size}"
    )


def _difference(held: _Bytes, compiled: CxxType, start: int, path: str, depth: int) -> str | None:
    if compiled.kind in ("struct", "array", "union"):
        found = (
            _misnamed(held.get(start + part.offset), part, compiled, depth)
            or _difference(held, part, start + part.offset, f"{path}.{part.name}", depth + 1)
            for part in compiled.parts()
        )
        if compiled.kind != "union":
            return next(filter(None, found), None)
        each = list(found)
        return each[0] if each and all(each) else None
    for byte in range(start, start + compiled.size):
        if byte not in held:
            return f"nothing at byte {byte}, where {path} was compiled with {compiled.spelling}"
        at, leaf = held[byte]
        if compiled.kind in TYPE_CODES:
            fits = at == start and _fits(leaf, compiled)
        else:  # a manifest has no type for it, so its bits are passed
            fits = leaf.type in _INTEGERS
        if not fits:
            where = f" at byte {at}" * (at != start)
            there = f"{path}: " * (path != leaf.name)
            there += compiled.spelling + f" at byte {start}" * (at != start)
            return f"{leaf}{where}, and was compiled with {there}"
    return None


def _fits(leaf: Param, compiled: CxxType) -> bool:
    if leaf.points_to and compiled.points_to not in (leaf.points_to, ANYTHING):
        return False
    if compiled.spelling.startswith(ENUM) and compiled.kind != "ptr":
        return leaf.type in _INTEGERS and leaf.type[1:] == compiled.kind[1:]
    return leaf.type == compiled.kind or {leaf.type, compiled.kind} in SAME_BITS


def _misnamed(
    first: tuple[int, Param] | None, member: CxxType, whole: CxxType, depth: int
) -> str | None:
    """Return a difference if a field has the name of another member, as when two are swapped."""
    if first is None or whole.kind != "struct" or member.kind == "other":
        return None
    for name in first[1].name.split(".")[depth : depth + 1]:
        if name != member.name and any(other.name == name for other in whole.members):
            return f"{first[1].name} in the place of {whole.spelling}'s {member.name}"
    return None


def swapped(declared: Sequence[Param], compiled: Sequence[CxxType]) -> str:
    """Return a difference if parameters have the source's names in another order, or else ""."""
    own, theirs = [param.name for param in declared], [item.name for item in compiled]
    for name, right in zip(own, theirs, strict=False):
        if name != right and name in theirs and right in own and theirs.count(right) == 1:
            return f"{name} in the place of {right}"
    return ""


def declare(compiled: Sequence[CxxType]) -> Iterator[Param | str]:
    """Yield each parameter as a manifest declares it, or else the reason why it cannot."""
    names = _unique(item.name for item in compiled)
    for name, item in zip(names, compiled, strict=True):
        try:
            if difference(param := parse_param(str(_declare(name, item))), item):
                raise UndeclarableError(f"the layout of {item.spelling}")
            yield param
        except UndeclarableError as error:
            yield f"a manifest has no type for {error}, in its parameter {name}"
        except InputError as error:
            yield error.message


def _declare(name: str, compiled: CxxType) -> Param:
    if compiled.kind in TYPE_CODES:
        # A float4* or an int4* often moves values of any type, 16 bytes at a time.
        is_typed = compiled.points_to != ANYTHING and not compiled.is_packed
        return Param(name, compiled.kind, compiled.points_to if is_typed else "")
    if compiled.kind not in ("struct", "array"):
        raise UndeclarableError(f"the {'union ' * (compiled.kind == 'union')}{compiled.spelling}")
    parts = [part for part in compiled.parts() if part.members or part.kind != "struct"]
    if not parts:
        raise UndeclarableError(f"the empty struct {compiled.spelling}")
    fields, end = [], 0
    for own, part in zip(_unique(part.name for part in parts), parts, strict=True):
        fields.append(field := _aligned(_declare(own, part), end, part.offset))
        end = part.offset + layout_of(field).size
    return _aligned(Param(name, "struct", fields=tuple(fields)), end, compiled.size)


def _aligned(param: Param, end: int, wanted: int) -> Param:
    """Return `param` with the least alignment that rounds `end` up to `wanted`, if there is one."""
    natural = layout_of(param).alignment
    for alignment in (natural, *(larger for larger in _ALIGNMENTS if larger > natural)):
        if end + -end % alignment == wanted:
            return param if alignment == natural else param._replace(alignment=alignment)
    return param


def _unique(names: Iterable[str]) -> list[str]:
    """Return `names`, with a number for each that is missing or repeated, as a pack's are."""
    found: dict[str, None] = {}
    for index, given in enumerate(names):
        name = given if given.isidentifier() else f"arg{index}"
        while name in found:
            name += f"_{index}"
        found[name] = None
    return list(found)
