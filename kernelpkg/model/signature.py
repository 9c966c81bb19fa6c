"""A kernel's parameters, as a manifest declares them, and how C++ lays them out."""

import functools
import re
import struct
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model.user_toml import choice_of

# Each type's code in the struct module, which also gives its size. It has none for a bf16's value.
TYPE_CODES = {
    "ptr": "Q",
    "i8": "b",
    "u8": "B",
    "i16": "h",
    "u16": "H",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "f16": "e",
    "bf16": "H",
    "f32": "f",
    "f64": "d",
    "bool": "?",
    "tensor_map": "128s",
}
# What a typed pointer may point to, with the name of torch's dtype.
DTYPES = {
    "i8": "int8",
    "u8": "uint8",
    "i16": "int16",
    "u16": "uint16",
    "i32": "int32",
    "u32": "uint32",
    "i64": "int64",
    "u64": "uint64",
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "bool": "bool",
}
_TENSOR_MAP_ALIGNMENT = 64


class Param(NamedTuple):
    """A parameter, or a struct's field. Its `type` is "struct" or a key of `TYPE_CODES`."""

    name: str
    type: str
    points_to: str = ""  # a typed pointer's key of `DTYPES`
    fields: "tuple[Param, ...]" = ()  # a struct's
    alignment: int = 0  # a struct's, if it is larger than its fields ask for

    def __str__(self) -> str:
        if self.type == "struct":
            aligned = f" align {self.alignment}" if self.alignment else ""
            return f"{self.name}: {{{', '.join(map(str, self.fields))}}}{aligned}"
        return f"{self.name}: {self.type}" + (self.points_to and f"[{self.points_to}]")


Signature = tuple[Param, ...]


class Layout(NamedTuple):
    size: int
    alignment: int
    leaves: tuple[tuple[int, Param], ...]  # by offset, all that is no struct, named as "view.data"


def layout_of(param: Param) -> Layout:
    if param.type != "struct":
        size = struct.calcsize(f"={TYPE_CODES[param.type]}")
        return Layout(size, min(size, _TENSOR_MAP_ALIGNMENT), ((0, param),))
    end, alignment = 0, param.alignment or 1
    leaves: list[tuple[int, Param]] = []
    for field in map(layout_of, param.fields):
        start = end + -end % field.alignment
        leaves += [
            (start + at, p._replace(name=f"{param.name}.{p.name}")) for at, p in field.leaves
        ]
        end, alignment = start + field.size, max(alignment, field.alignment)
    return Layout(end + -end % alignment, alignment, tuple(leaves))


def split_params(text: str) -> list[str]:
    """Split a list of parameters at the commas that are outside braces."""
    parts, depth = [""], 0
    for piece in re.split(r"([{},])", text):
        depth += (piece == "{") - (piece == "}")
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    return [part for part in parts if part.strip()]


@functools.lru_cache(1024)  # a module's kernels share most of their parameters
def parse_param(text: str) -> Param:
    match = re.fullmatch(r"\s*(\w+)\s*:\s*(\S.*)", text, re.S)
    if not match:
        raise InputError(f"cannot read the parameter {text!r}", 'write it as in "n: i32"')
    name, written = match[1], match[2].strip()
    if braces := re.fullmatch(r"\{(.*)\}(?:\s*align\s*([0-9]{1,3}))?", written, re.S):
        fields = tuple(map(parse_param, split_params(braces[1])))
        return Param(name, "struct", fields=fields, alignment=int(braces[2] or 0))
    if pointer := re.fullmatch(r"ptr\s*\[(.*)\]", written, re.I):
        return Param(name, "ptr", choice_of(pointer[1], f"what {name} points to", DTYPES))
    return Param(name, choice_of(written, f"the type of {name}", TYPE_CODES))


def check_kernel_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise InputError(f"{name!r} is not a kernel's name", 'use the extern "C" function\'s name')
    return name


def format_signature(name: str, signature: Signature) -> str:
    return f"{name}({', '.join(map(str, signature))})"
