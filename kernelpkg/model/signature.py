"""A kernel's parameters, as a manifest declares them, and how C++ lays them out."""

import functools
import re
import struct
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model import limits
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
_TENSOR_MAP_ALIGNMENT = 64  # what the GPU needs, and what CUDA 12 gives it. CUDA 13 gives it 128.


class Param(NamedTuple):
    """A parameter, or a struct's field. Its `type` is "struct" or a key of `TYPE_CODES`.

    An array is a struct whose fields are named _0, _1 and so on.
    """

    name: str
    type: str
    points_to: str = ""  # a typed pointer's key of `DTYPES`
    fields: "tuple[Param, ...]" = ()  # a struct's
    alignment: int = 0  # if it is larger than its type or its fields ask for

    def __str__(self) -> str:
        return f"{self.name}: {self.written_type}"

    @property
    def written_type(self) -> str:
        fields = self.fields
        if not fields:
            text = self.type + (self.points_to and f"[{self.points_to}]")
        elif fields == elements(fields[0], len(fields)) and not fields[0].alignment:
            text = f"{fields[0].written_type}[{len(fields)}]"
            text = re.sub(r"((?:\[\d+\])+)(\[\d+\])$", r"\2\1", text)  # outermost first, as in C
        else:
            text = f"{{{', '.join(map(str, fields))}}}"
        return f"{text} align {self.alignment}" if self.alignment else text


Signature = tuple[Param, ...]


class Layout(NamedTuple):
    size: int
    alignment: int
    leaves: tuple[tuple[int, Param], ...]  # by offset, all that is no struct, named as "view.data"


def layout_of(param: Param) -> Layout:
    if param.type != "struct":
        size = struct.calcsize(f"={TYPE_CODES[param.type]}")
        return Layout(size, max(min(size, _TENSOR_MAP_ALIGNMENT), param.alignment), ((0, param),))
    end, alignment = 0, param.alignment or 1
    leaves: list[tuple[int, Param]] = []
    for field in map(layout_of, param.fields):
        start = end + -end % field.alignment
        leaves += [
            (start + at, p._replace(name=f"{param.name}.{p.name}")) for at, p in field.leaves
        ]
        end, alignment = start + field.size, max(alignment, field.alignment)
    return Layout(end + -end % alignment, alignment, tuple(leaves))


def elements(element: Param, count: int) -> tuple[Param, ...]:
    """Return the fields of an array."""
    return tuple(element._replace(name=f"_{index}") for index in range(count))


def split_params(text: str) -> list[str]:
    """Split a list of parameters at the commas that are outside braces."""
    parts: list[str] = []
    depth, pieces = 0, []
    for piece in text.split(","):
        pieces.append(piece)
        if not (depth := depth + piece.count("{") - piece.count("}")):
            parts.append(",".join(pieces))
            pieces = []
    return [part for part in (*parts, ",".join(pieces)) if part.strip()]


@functools.lru_cache(1024)  # a module's kernels share most of their parameters
def parse_param(text: str) -> Param:
    return _parse_field(text, 0)


def _parse_field(text: str, depth: int) -> Param:
    match = re.fullmatch(r"\s*(\w+)\s*:\s*(\S.*)", text, re.S)
    if not match:
        raise InputError(f"cannot read the parameter {text[:200]!r}", 'write it as in "n: i32"')
    return _parse_type(match[1], match[2].strip(), depth)


def _parse_type(name: str, text: str, depth: int) -> Param:
    if text in TYPE_CODES:
        return Param(name, text)
    if depth > limits.STRUCT_DEPTH:
        raise InputError(f"{name} is nested deeper than the limit of {limits.STRUCT_DEPTH}")
    if text.count("{") != text.count("}"):
        raise InputError(
            f"the braces of {name} do not match", 'write it as in "v: {x: f32, y: f32}"'
        )
    inner, word, number = text.rpartition("align")
    if word and number.strip(" \t\n()").isdecimal():
        param = _parse_type(name, inner.strip(), depth + 1)
        return _within_limits(param._replace(alignment=_alignment(name, number.strip(" \t\n()"))))
    inner, _, inside = text.removesuffix("]").rpartition("[")
    if text.endswith("]") and inside.strip().isdecimal():
        return _parse_array(name, text, depth)
    if text.endswith("]") and inner.strip().lower() == "ptr":
        return Param(name, "ptr", choice_of(inside, f"what {name} points to", DTYPES))
    if text.startswith("{") and text.endswith("}"):
        return _parse_struct(name, text[1:-1], depth)
    return Param(name, choice_of(text[:200], f"the type of {name}", TYPE_CODES))


def _parse_struct(name: str, text: str, depth: int) -> Param:
    if not (parts := split_params(text)):
        raise InputError(f"the struct {name} has no fields", "an empty struct is one byte: use u8")
    _check_count(name, text.count(",") - text.count("}"))
    fields: dict[str, Param] = {}
    count = 0
    for field in (_parse_field(part, depth + 1) for part in parts):
        if field.name in fields:
            raise InputError(f"the struct {name} has two fields named {field.name}", "rename one")
        fields[field.name] = field
        _check_count(name, count := count + len(layout_of(field).leaves))
    return _within_limits(Param(name, "struct", fields=tuple(fields.values())))


def _parse_array(name: str, text: str, depth: int) -> Param:
    counts = []
    while text.endswith("]") and (parts := text[:-1].rpartition("["))[2].strip().isdecimal():
        text = parts[0].strip()
        counts.append(int(parts[2].strip()[:10]))
        if depth + len(counts) > limits.STRUCT_DEPTH:
            raise InputError(f"{name} is nested deeper than the limit of {limits.STRUCT_DEPTH}")
    param = _parse_type(name, text, depth + len(counts))
    for count in counts:
        if not count:
            raise InputError(f"the array {name} has no elements", "leave it out")
        _check_count(name, count * len(layout_of(param).leaves))
        param = Param(name, "struct", fields=elements(param, count))
    return _within_limits(param)


def _alignment(name: str, digits: str) -> int:
    if (number := int(digits[:10])).bit_count() != 1:
        raise InputError(f"the alignment of {name}, {digits[:20]}, is not a power of two")
    return number


def _check_count(name: str, count: int) -> None:
    if count > limits.STRUCT_FIELDS:
        raise InputError(
            f"{name} has more than the limit of {limits.STRUCT_FIELDS:,} fields",
            "pass a pointer to it",
        )


def _within_limits(param: Param) -> Param:
    if max(layout_of(param)[:2]) > limits.PARAMETER_BYTES:
        raise InputError(
            f"{param.name} takes more than the {limits.PARAMETER_BYTES:,} bytes that CUDA passes",
            "pass a pointer to it",
        )
    return param


def check_kernel_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise InputError(
            f"{name!r} is not a kernel's name",
            'use letters, digits and _; a C++ name goes in its table, as function = "ns::gemm<64>"',
        )
    return name


def check_function(name: str, text: str) -> str:
    """Return the C++ name of the kernel `name` on one line. Raise if it holds anything else."""
    text = " ".join(text.split()).removeprefix("&")
    depth = lowest = 0
    for character in text[: limits.FUNCTION_LENGTH]:
        lowest = min(lowest, depth := depth + (character == "(") - (character == ")"))
    is_name = re.fullmatch(r"[A-Za-z_:(][\w:<>,()\[\]*&|+\-/.!='~^ ]*", text, re.A)
    is_whole = not (depth or lowest or "//" in text or "/*" in text)
    if not (is_name and is_whole) or len(text) > limits.FUNCTION_LENGTH:
        raise InputError(
            f"kernels.{name}.function is not a C++ function's name: {text[:200]!r}",
            'write it as in function = "ns::gemm<float, 128>"',
        )
    return text


def format_signature(name: str, signature: Signature) -> str:
    return f"{name}({', '.join(map(str, signature))})"
