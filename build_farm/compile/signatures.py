"""Read the parameter types of compiled kernels, and check them against a manifest.

PTX gives each parameter's size, but shows a pointer as a 64-bit integer. So the C++ types come
from the launch stubs that nvcc writes. NVRTC writes none, so there we look at how it is used.
"""

import ctypes
import re
import struct
from collections.abc import Mapping, Sequence

from kernelpkg.errors import BuildError
from kernelpkg.model import user_toml
from kernelpkg.model.codec import Json
from kernelpkg.model.signature import TYPE_CODES, Signature, format_signature

# Compiled types that are ambiguous, with the manifest types that each may be.
_AMBIGUOUS = {
    "i8": ("bool",),
    "b32": ("i32", "u32", "f32"),
    "b64": ("i64", "u64", "f64", "ptr"),
    "i64 or ptr": ("i64", "u64", "ptr"),
}

_ENTRY = re.compile(r"^(?:\.\w+ )*\.entry (\w+)\s*(?:\((.*?)\))?(.*?)^}", re.M | re.S)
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
_SAME_BITS = ({"i32", "u32"}, {"i64", "u64"})


def read_kernels(ptx: str, stubs: str = "") -> dict[str, list[str]]:
    """Return the parameter types of each kernel, by its symbol."""
    entries = _ENTRY.findall(ptx)
    # A stub whose mangled name is a kernel too belongs to a C++ overload, not to the C kernel.
    mangled = set(re.findall(r"__device_stub_(_Z\w+)\(", stubs)) - {name for name, *_ in entries}
    kernels = {}
    for name, params, body in entries:
        types = [_ptx_type(param, body) for param in params.split(",") if param.strip()]
        for symbol in mangled:
            cxx = _parameters(symbol) if symbol.startswith(f"_Z{len(name)}{name}") else ()
            if len(cxx) == len(types):
                types = [_cxx_type(c) or known for c, known in zip(cxx, types, strict=True)]
        kernels[name] = types
    return kernels


def place_kernels(declared: Mapping[str, Signature], cubins: Mapping[str, Json]) -> dict[str, str]:
    """Return the cubin that holds each declared kernel. Raise if its signature differs."""
    places = {}
    for name, signature in declared.items():
        files = [file for file, kernels in cubins.items() if name in kernels]
        if not files:
            raise _not_compiled(name, [symbol for kernels in cubins.values() for symbol in kernels])
        if len(files) > 1:
            raise BuildError(
                f"the kernel {name} is in both {files[0]} and {files[1]}", "rename one"
            )
        _check(name, signature, cubins[files[0]][name])
        places[name] = files[0]
    return places


def declarable(compiled: str) -> str | None:
    """Return the manifest's type for a compiled parameter, or None if there is none."""
    return compiled if compiled in TYPE_CODES else _AMBIGUOUS.get(compiled, (None,))[0]


def _check(name: str, signature: Signature, compiled: Sequence[str]) -> None:
    if len(signature) != len(compiled):
        problem = f"{len(signature)} parameters, and was compiled with {len(compiled)}"
    else:
        pairs = zip(signature, compiled, strict=True)
        wrong = [f"{p}, and was compiled with {c}" for p, c in pairs if not _fits(p.type, c)]
        if not wrong:
            return
        problem = wrong[0]
    raise BuildError(
        f"the kernel {name} is declared with {problem}\n"
        f"  declared: {format_signature(name, signature)}\n"
        f"  compiled: {name}({', '.join(compiled)})",
        f"correct [kernels.{name}] in the manifest, or the source",
    )


def _fits(declared: str, compiled: str) -> bool:
    return declared in _AMBIGUOUS.get(compiled, (compiled,)) or {declared, compiled} in _SAME_BITS


def _not_compiled(name: str, symbols: list[str]) -> BuildError:
    plain = [symbol for symbol in symbols if not symbol.startswith("_Z")]
    if plain and not any(f"{len(name)}{name}" in symbol for symbol in symbols):
        hint = user_toml.nearest(name, plain)
    else:
        hint = f'define it as `extern "C" __global__ void {name}(...)`'
    return BuildError(f"the manifest declares the kernel {name}, which was not compiled", hint)


def _ptx_type(declaration: str, body: str) -> str:
    if not (match := _PARAM.search(declaration)):
        return "an unknown type"
    alignment, letter, bits, is_pointer, name, length = match.groups()
    if length:  # a struct; it may be declared as a number of the same size and alignment
        is_number = alignment == length and int(length) in map(struct.calcsize, TYPE_CODES.values())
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


def _parameters(symbol: str) -> list[str]:
    """Return the parameter types in a mangled name, where typedefs are already resolved."""
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return []
    demangle.restype = ctypes.c_char_p
    text = demangle(symbol.encode(), None, None, None) or b""
    types, depth = [""], 0
    for character in text.decode().partition("(")[2][:-1]:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            types.append("")
        else:
            types[-1] += character
    return [text.strip() for text in types if text]
