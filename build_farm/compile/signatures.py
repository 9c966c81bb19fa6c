"""Read the parameter types of compiled kernels, and check them against a manifest.

A kernel with only the basic types is checked by what its build writes anyway. PTX gives each
parameter's size, but shows a pointer as a 64-bit integer. So the C++ types come from the launch
stubs that nvcc writes. NVRTC writes none, so there we look at how it is used.

Any other kernel is checked against `cxx_types`, for which the compiler's front end runs again.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from build_farm.compile.cxx_types import CxxType, pointers_to, read_types
from build_farm.compile.declarations import SAME_BITS, declare, difference, swapped
from build_farm.compile.mangling import demangle, is_mangled
from kernelpkg import log
from kernelpkg.errors import BuildError
from kernelpkg.model import user_toml
from kernelpkg.model.bundle import Kernel
from kernelpkg.model.codec import Json
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.signature import Param, format_signature

_MOST_RETRIES = 8  # of the front end, for kernels that its first pass does not describe
_BASIC = {"ptr", "i32", "u32", "i64", "u64", "f32", "f64", "bool"}
# Compiled types that are ambiguous, with the basic types that each may be.
_AMBIGUOUS = {
    "i8": ("bool",),
    "b32": ("i32", "u32", "f32"),
    "b64": ("i64", "u64", "f64", "ptr"),
    "i64 or ptr": ("i64", "u64", "ptr"),
}

# A definition, not a declaration: before its body, only a quoted .pragma ends in a semicolon.
_ENTRY = re.compile(
    r'^(?:\.\w+ )*\.entry ([\w$]+)\s*(?:\(([^)]*)\))?(?:[^;{]|(?<=");)*\{(.*?)^}', re.M | re.S
)
_PARAM = re.compile(r"\.param (?:\.align (\d+) )?\.([a-z])(\d+)( \.ptr)?.*?(\w+)(?:\[(\d+)\])?\s*$")
_CXX_TYPES = {
    "bool": "bool",
    "int": "i32",
    "unsigned int": "u32",
    "long": "i64",
    "long long": "i64",
    "unsigned long": "u64",
    "unsigned long long": "u64",
    "float": "f32",
    "double": "f64",
}


class Compiled(NamedTuple):
    """A kernel as it was compiled. Each list has an item for each parameter."""

    basic_types: list[str]
    types: list[CxxType] | None = None  # None if they were not read
    names: tuple[str, ...] = ()  # of the manifest's kernels whose `function` it is

    @staticmethod
    def from_json(row: Json) -> "Compiled":
        types = row["types"] and list(map(CxxType.from_json, row["types"]))
        return Compiled(row["basic_types"], types, tuple(row["names"]))


Kernels = Mapping[str, Compiled]  # by symbol


def needs_types(manifest: Manifest) -> bool:
    """Return True if a kernel cannot be checked without its C++ types."""
    return not all(_is_basic(name, manifest) for name in manifest.kernels)


def read_kernels(
    ptx: str, stubs: str, symbols: Mapping[str, str], is_exact: bool, debug: Callable[[str], str]
) -> Kernels:
    """Return each kernel in `ptx`. `symbols` has those of the manifest's functions, by name.

    `debug(text)` returns the PTX under -G, with `text` added to the source, or "" if that fails.
    It is called if `is_exact`, or where the PTX and the stubs leave a C kernel's types in doubt.
    """
    entries = _ENTRY.findall(ptx)
    params = {name: list(filter(str.strip, listed.split(","))) for name, listed, _ in entries}
    # A stub whose mangled name is a kernel too belongs to a C++ overload, not to the C kernel.
    mangled = set(re.findall(r"__device_stub_(_Z\w+)\(", stubs)) - {name for name, *_ in entries}
    kernels = {}
    for name, _, body in entries:
        basic = [_ptx_type(param, body) for param in params[name]]
        for symbol in mangled:
            cxx = demangle(symbol)[1] if symbol.startswith(f"_Z{len(name)}{name}") else ()
            if len(cxx) == len(basic):
                basic = [_cxx_type(c) or known for c, known in zip(cxx, basic, strict=True)]
        names = tuple(own for own, symbol in symbols.items() if symbol == name)
        kernels[name] = Compiled(basic, None, names)
        is_exact |= not (is_mangled(name) or _BASIC.issuperset(basic))
    types = _types_of(params, debug) if is_exact and params else {}
    return {name: kernel._replace(types=types.get(name)) for name, kernel in kernels.items()}


def _types_of(
    params: Mapping[str, list[str]], debug: Callable[[str], str]
) -> dict[str, list[CxxType]]:
    """Return the C++ types of each kernel, if they have the sizes of its `params` in the PTX."""

    def whole(ptx: str) -> dict[str, list[CxxType]]:
        return {
            name: types
            for name, types in read_types(ptx).items()
            if name in params and [t.size for t in types] == list(map(_ptx_size, params[name]))
        }

    found = whole(ptx := debug(""))
    lacking = [name for name in sorted(params.keys() - found.keys()) if pointers_to([name])]
    if not (ptx and lacking):
        return found
    if (ptx := debug(pointers_to(lacking))) or len(lacking) == 1:
        return whole(ptx) | found
    for name in lacking[:_MOST_RETRIES]:  # one that cannot be named has failed them all
        found = whole(debug(pointers_to([name]))) | found
    return found


def place_kernels(manifest: Manifest, cubins: Mapping[str, Kernels]) -> dict[str, Kernel]:
    """Return where each declared kernel is. Raise if its signature differs."""
    places = {}
    for name, signature in manifest.kernels.items():
        found = [
            (file, symbol)
            for file, kernels in cubins.items()
            for symbol, kernel in kernels.items()
            if (name in kernel.names if name in manifest.functions else name == symbol)
        ]
        if not found:
            symbols = [symbol for kernels in cubins.values() for symbol in kernels]
            raise _not_compiled(name, manifest.functions.get(name), symbols)
        if len(found) > 1:
            raise BuildError(
                f"the kernel {name} is in both {found[0][0]} and {found[1][0]}", "rename one"
            )
        ((file, symbol),) = found
        _check(name, manifest, cubins[file][symbol])
        places[name] = Kernel(file, signature, "" if symbol == name else symbol)
    return places


def _is_basic(name: str, manifest: Manifest) -> bool:
    types = {param.written_type for param in manifest.kernels[name]}
    return types <= _BASIC and name not in manifest.functions


def _check(name: str, manifest: Manifest, compiled: Compiled) -> None:
    """Raise if a signature differs. Only warn if its basic types pass for others of their size."""
    signature, is_basic = manifest.kernels[name], _is_basic(name, manifest)
    shown = compiled.basic_types
    if compiled.types is not None:
        declared = zip(declare(compiled.types), compiled.types, strict=True)
        shown = [str(p) if isinstance(p, Param) else f"{t.name}: {t.spelling}" for p, t in declared]
    elif not is_basic:
        raise BuildError(
            f"the compiler did not describe the parameters of {name}, so they cannot be checked",
            "see that its source compiles with -G, and that its body uses each struct parameter",
        )
    if len(signature) != len(shown):
        problem = f"{len(signature)} parameters, and was compiled with {len(shown)}"
    else:
        types = compiled.types or ()
        problem = next(filter(None, map(difference, signature, types)), swapped(signature, types))
        if is_basic:
            pairs = zip(signature, compiled.basic_types, strict=True)
            wrong = [f"{p}, and was compiled with {c}" for p, c in pairs if not _fits(p.type, c)]
            if problem and not wrong:
                right = f"it was compiled as {name}({', '.join(shown)})"
                log.warn_once(f"{manifest.name}: {name} is declared with {problem}; {right}")
            problem = (problem or wrong[0]) if wrong else ""
    if problem:
        raise BuildError(
            f"the kernel {name} is declared with {problem}\n"
            f"  declared: {format_signature(name, signature)}\n"
            f"  compiled: {name}({', '.join(shown)})",
            f"correct [kernels.{name}] in the manifest, or the source",
        )


def _fits(declared: str, compiled: str) -> bool:
    return declared in _AMBIGUOUS.get(compiled, (compiled,)) or {declared, compiled} in SAME_BITS


def _not_compiled(name: str, function: str | None, symbols: Sequence[str]) -> BuildError:
    if function:
        return BuildError(
            f"the function of {name}, {function}, is no kernel that its source defines",
            "name a __global__ function that has a body",
        )
    plain = [symbol for symbol in symbols if not is_mangled(symbol)]
    if cxx := next((s for s in symbols if is_mangled(s) and f"{len(name)}{name}" in s), None):
        hint = f'add function = "{demangle(cxx)[0]}" to its table, or make it extern "C"'
    elif close := user_toml.suggest(name, plain):
        hint = close
    else:
        hint = f'define it as `extern "C" __global__ void {name}(...)`, or give its C++ name, '
        hint += f'as in function = "{name}<float>"'
        hint += f"; the source has {', '.join(sorted(plain)[:20])}" if plain else ""
    return BuildError(f"the manifest declares the kernel {name}, which was not compiled", hint)


def _ptx_size(declaration: str) -> int:
    match = _PARAM.search(declaration)
    return int(match[3]) // 8 * int(match[6] or 1) if match else 0


def _ptx_type(declaration: str, body: str) -> str:
    if not (match := _PARAM.search(declaration)):
        return "an unknown type"
    alignment, letter, bits, is_pointer, name, length = match.groups()
    if length:  # a struct; it may be declared as a number of the same size and alignment
        is_number = alignment == length and int(length) in (1, 4, 8)
        return f"b{int(length) * 8}".replace("b8", "i8") if is_number else f"{length}-byte struct"
    if letter == "f":
        return f"f{bits}"
    if bits != "64":
        return "b32" if (letter, bits) == ("b", "32") else f"i{bits}"
    loaded = re.search(rf"ld\.param\.\w+\s+(%\w+), \[{name}\]", body)
    if is_pointer or (loaded and re.search(rf"cvta\.to\.global\.u64\s+%\w+, {loaded[1]};", body)):
        return "ptr"
    return "b64" if letter == "b" else "i64 or ptr"


def _cxx_type(text: str) -> str | None:
    return "ptr" if text.endswith(("*", "&")) or "(*)" in text else _CXX_TYPES.get(text)
