"""Check a launch against its kernel's signature. None of this needs a GPU."""

import numbers
import operator
import struct
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from kernelpkg.errors import LaunchError
from kernelpkg.model.signature import TYPE_CODES, Param, Signature, format_signature
from kernelpkg.runtime.driver import SLOT, Shape

_MOST_BLOCKS = 2**31 - 1
_MOST_BLOCKS_YZ = 65535
_MOST_THREADS = 1024
_MOST_THREADS_Z = 64
_MOST_SHARED_BYTES = 2**31 - 1  # what the driver can be asked for; it knows the device's limit

_LIMITS = {
    "grid": (_MOST_BLOCKS, _MOST_BLOCKS_YZ, _MOST_BLOCKS_YZ),
    "block": (_MOST_THREADS, _MOST_THREADS, _MOST_THREADS_Z),
}
_PADDING = {1: (1, 1), 2: (1,), 3: ()}
_HOW_TO_LAUNCH = "write kernel[grid, block](...) or kernel[grid, block, shared_bytes](...)"


def packer(signature: Signature, more: str = "") -> struct.Struct:
    """Return a struct that writes each value into its slot, and refuses one that does not fit."""
    codes = (TYPE_CODES[param.type] for param in signature)
    return struct.Struct("=" + "".join(f"{c}{SLOT - struct.calcsize(c)}x" for c in codes) + more)


def check_types(name: str, signature: Signature, arguments: Sequence[object]) -> None:
    if len(arguments) != len(signature):
        given = ", ".join(type(argument).__name__ for argument in arguments)
        raise LaunchError(
            f"{name} takes {len(signature)} arguments, and was given {len(arguments)}\n"
            f"  built as:  {format_signature(name, signature)}\n"
            f"  called as: {name}({given})",
            "correct the call, or the kernel and its params in module.toml",
        )
    for param, argument in zip(signature, arguments, strict=True):
        if needed := _unmet(param, argument):
            raise _refusal(name, signature, param, f"needs {needed}, not {type(argument).__name__}")


def check_values(name: str, signature: Signature, arguments: Sequence[Any]) -> None:
    """Raise if a number does not fit, or the tensors are not dense and on one GPU."""
    tensors = []
    for param, argument in zip(signature, arguments, strict=True):
        if isinstance(argument, Tensor):
            tensors.append((param, argument))
        elif argument is not None:
            try:
                packer((param,)).pack(argument)
            except (struct.error, OverflowError):
                raise _refusal(name, signature, param, f"cannot hold {argument}") from None
    for param, tensor in tensors:
        first, device = tensors[0][0].name, tensors[0][1].device
        if not tensor.is_cuda:
            where = "a CPU tensor" if tensor.is_cpu else f"a tensor on {tensor.device}"
            raise _refusal(name, signature, param, f"needs a CUDA tensor, not {where}")
        if tensor.device != device:
            fault = f"is on {tensor.device}, but {first} is on {device}"
            raise _refusal(name, signature, param, fault)
        try:
            tensor.data_ptr()
        except RuntimeError:
            raise _refusal(name, signature, param, "needs a dense tensor") from None


def plain_values(arguments: Sequence[object]) -> list[object]:
    """Return checked arguments with each tensor replaced by its address, and None by 0."""
    return [a.data_ptr() if isinstance(a, Tensor) else 0 if a is None else a for a in arguments]


def plain_shape(index: Any) -> Shape | None:
    """Return `shape_of(index)` quickly if it is valid and only tuples and ints, else None."""
    try:
        grid, block, shared = index if len(index) == 3 else index + (0,)  # noqa: RUF005
        a, b, c = (grid, 1, 1) if type(grid) is int else grid + _PADDING[len(grid)]
        x, y, z = (block, 1, 1) if type(block) is int else block + _PADDING[len(block)]
    except (TypeError, ValueError, KeyError):
        return None
    if (
        type(a) is type(b) is type(c) is type(x) is type(y) is type(z) is type(shared) is int
        and 0 <= a <= _MOST_BLOCKS
        and 0 <= b | c <= _MOST_BLOCKS_YZ
        and x > 0
        and 0 < z <= _MOST_THREADS_Z
        and 0 < x * y * z <= _MOST_THREADS
        and 0 <= shared <= _MOST_SHARED_BYTES
    ):
        return a, b, c, x, y, z, shared
    return None


def shape_of(name: str, index: object) -> Shape:
    """Check and return the shape between the brackets of `kernel[grid, block, shared_bytes]`."""
    if not isinstance(index, tuple) or len(index) not in (2, 3):
        raise LaunchError(f"cannot launch {name}[{index!r}]", _HOW_TO_LAUNCH)
    grid, block, shared = (*index, 0)[:3]
    x, y, z = _dimensions(name, "block", block)
    if x * y * z > _MOST_THREADS:
        raise LaunchError(
            f"{name}: a block of {x * y * z} threads is too large",
            f"use at most {_MOST_THREADS} threads",
        )
    if not isinstance(shared, numbers.Integral) or not 0 <= int(shared) <= _MOST_SHARED_BYTES:
        raise LaunchError(f"{name}: shared_bytes cannot be {shared!r}", "give a number of bytes")
    return *_dimensions(name, "grid", grid), x, y, z, int(shared)


def _dimensions(name: str, what: str, value: object) -> tuple[int, int, int]:
    limits = _LIMITS[what]
    least = 0 if what == "grid" else 1  # an empty grid, for an empty tensor, launches nothing
    sizes = value if isinstance(value, tuple | list) else (value,)
    if 1 <= len(sizes) <= 3 and all(
        isinstance(size, int | numbers.Integral) and least <= int(size) <= limit
        for size, limit in zip(sizes, limits, strict=False)
    ):
        x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
        return x, y, z
    raise LaunchError(
        f"{name}: the {what} cannot be {value!r}",
        f"give an integer, or a tuple of up to three, from {least} up to {limits}",
    )


def _unmet(param: Param, argument: object) -> str | None:
    """Return what `param` needs, or None if `argument` fits. NumPy's scalars count as numbers."""
    match param.type:
        case "ptr":
            return None if argument is None or isinstance(argument, Tensor) else "a tensor or None"
        case "bool":
            return None if type(argument).__name__ in ("bool", "bool_") else "True or False"
        case "f32" | "f64":
            return None if isinstance(argument, numbers.Real) else "a number"
    return None if isinstance(argument, numbers.Integral) else "an integer"


def _refusal(name: str, signature: Signature, param: Param, fault: str) -> LaunchError:
    return LaunchError(
        f"{name}: argument {signature.index(param) + 1} ({param}) {fault}",
        f"the kernel is {format_signature(name, signature)}, with all tensors on one GPU",
    )
