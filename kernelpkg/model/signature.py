"""A kernel's parameters, as a manifest declares them."""

import functools
import re
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model.user_toml import choice_of

# Each type's code in the struct module, which also gives its size and alignment.
TYPE_CODES = {
    "ptr": "Q",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "f32": "f",
    "f64": "d",
    "bool": "?",
}


class Param(NamedTuple):
    name: str
    type: str

    def __str__(self) -> str:
        return f"{self.name}: {self.type}"


Signature = tuple[Param, ...]


@functools.lru_cache(1024)  # a module's kernels share most of their parameters
def parse_param(text: str) -> Param:
    match = re.fullmatch(r"\s*(\w+)\s*:\s*(\S.*)", text)
    if not match:
        raise InputError(f"cannot read the parameter {text!r}", 'write it as in "n: i32"')
    return Param(match[1], choice_of(match[2], f"the type of {match[1]}", TYPE_CODES))


def check_kernel_name(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise InputError(f"{name!r} is not a kernel's name", 'use the extern "C" function\'s name')
    return name


def format_signature(name: str, signature: Signature) -> str:
    return f"{name}({', '.join(map(str, signature))})"
