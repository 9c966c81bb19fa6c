"""Check a launch's arguments against its kernel's signature. None of this needs a GPU."""

import numbers
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernelpkg.errors import LaunchError
from kernelpkg.model.signature import DTYPES, TYPE_CODES, Param, Signature, format_signature
from kernelpkg.runtime.packing import bf16_bits
from kernelpkg.runtime.tensor_maps import RawTensorMap, TensorMap, bytes_of


class Given(NamedTuple):
    """An argument, or a field of one, with its parameter. A field is named as in "view.data"."""

    position: int
    param: Param
    value: Any

    @property
    def tensor(self) -> Tensor | None:
        value = self.value.tensor if isinstance(self.value, TensorMap) else self.value
        return value if isinstance(value, Tensor) else None


def dtype_of(param: Param) -> torch.dtype | None:
    return getattr(torch, DTYPES[param.points_to]) if param.points_to else None


def check_types(name: str, signature: Signature, arguments: Sequence[object]) -> list[Given]:
    """Return each argument, followed by its fields. Raise if one is of the wrong type or dtype."""
    if len(arguments) != len(signature):
        types = ", ".join(type(argument).__name__ for argument in arguments)
        raise LaunchError(
            f"{name} takes {len(signature)} arguments, and was given {len(arguments)}\n"
            f"  built as:  {format_signature(name, signature)}\n"
            f"  called as: {name}({types})",
            "correct the call, or the kernel and its params in module.toml",
        )

    def walk(given: Given) -> Iterator[Given]:
        position, param, value = given
        if fault := _fault(param, value):
            raise _refusal(name, signature, given, fault)
        yield given
        for at, field in enumerate(param.fields):
            named = field._replace(name=f"{param.name}.{field.name}")
            yield from walk(Given(position, named, value[at]))

    return [g for at, param in enumerate(signature) for g in walk(Given(at, param, arguments[at]))]


def plain_values(name: str, signature: Signature, checked: Sequence[Given]) -> list[object]:
    """Return what `Packing.format` takes. Raise if a number does not fit or a tensor is sparse."""
    values = []
    for given in checked:
        if given.param.type == "struct":
            continue
        try:
            values.append(_plain(given.param.type, given.value))
            struct.pack(f"={TYPE_CODES[given.param.type]}", values[-1])
        except (struct.error, OverflowError):
            raise _refusal(name, signature, given, f"cannot hold {given.value}") from None
        except RuntimeError:
            raise _refusal(name, signature, given, "needs a dense tensor") from None
    return values


def device_of(name: str, signature: Signature, checked: Sequence[Given]) -> int | None:
    """Return the tensors' GPU, or None if there is no tensor. Raise unless they share one."""
    tensors = [(given, tensor) for given in checked if (tensor := given.tensor) is not None]
    for given, tensor in tensors:
        first, device = tensors[0][0].param.name, tensors[0][1].device
        if not tensor.is_cuda:
            where = "a CPU tensor" if tensor.is_cpu else f"a tensor on {tensor.device}"
            raise _refusal(name, signature, given, f"needs a CUDA tensor, not {where}")
        if tensor.device != device:
            fault = f"is on {tensor.device}, but {first} is on {device}"
            raise _refusal(name, signature, given, fault)
    return tensors[0][1].get_device() if tensors else None


def _plain(kind: str, value: Any) -> object:
    match kind:
        case "ptr":
            return 0 if value is None else value.data_ptr()
        case "bf16":
            return bf16_bits(value)
        case "tensor_map":
            return bytes_of(value)
    return value


def _fault(param: Param, value: Any) -> str | None:
    """Return why `value` cannot be passed for `param`, apart from its fields, or None."""
    if needed := _unmet(param, value):
        return f"needs {needed}, not {type(value).__name__}"
    if isinstance(value, Tensor) and dtype_of(param) not in (None, value.dtype):
        return f"needs a tensor of {dtype_of(param)}, not of {value.dtype}"
    if param.type == "struct":
        names = [field.name for field in param.fields]
        if len(value) != len(names):
            return f"has {len(names)} fields, and was given {len(value)}"
        own = getattr(value, "_fields", ())
        if any(mine in names and mine != theirs for mine, theirs in zip(own, names, strict=False)):
            return f"has its fields in another order than {type(value).__name__}({', '.join(own)})"
    return None


def _unmet(param: Param, value: object) -> str | None:
    """Return what `param` needs, or None if `value` fits. NumPy's scalars count as numbers."""
    match param.type:
        case "ptr":
            return None if value is None or isinstance(value, Tensor) else "a tensor or None"
        case "struct":
            return None if isinstance(value, tuple | list) else "a tuple or a list"
        case "tensor_map":
            fits = isinstance(value, TensorMap | RawTensorMap)
            return None if fits else "a kernelpkg.tensor_map() or a CUtensorMap"
        case "bool":
            return None if type(value).__name__ in ("bool", "bool_") else "True or False"
        case "f16" | "bf16" | "f32" | "f64":
            return None if isinstance(value, numbers.Real) else "a number"
    return None if isinstance(value, numbers.Integral) else "an integer"


def _refusal(name: str, signature: Signature, given: Given, fault: str) -> LaunchError:
    return LaunchError(
        f"{name}: argument {given.position + 1} ({given.param}) {fault}",
        f"the kernel is {format_signature(name, signature)}, with all tensors on one GPU",
    )
