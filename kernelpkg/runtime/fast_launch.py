"""A fast launch, for a call whose argument types have been checked before.

A loop over the arguments would cost more than the driver does, so a function is generated for each
signature. It hands any new or wrong call to the checked launch, before anything is launched.
"""

import functools
import struct
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from kernelpkg.model.signature import Param, Signature
from kernelpkg.runtime.arguments import dtype_of
from kernelpkg.runtime.frame import packer
from kernelpkg.runtime.function import Function
from kernelpkg.runtime.packing import bf16_bits, packing_of
from kernelpkg.runtime.shapes import Shape
from kernelpkg.runtime.tensor_maps import TensorMap, bytes_of

Launch = Callable[..., None]

_BIND = """
def bind(shape, packed_shape):
    def launch(*arguments):
        if not is_dynamo_compiling():
            try:
                device = None
                {steps}
                if device is None and functions:
                    device = current_device()
                function = functions[device]
                packed = pack({values}packed_shape, function.stream(device))
            except NEW_OR_WRONG:
                pass
            else:
                if status := function.submit(packed):
                    raise function.failure(shape, status)
                return
        checked_launch(shape, *arguments)

    return launch
"""
# Each step turns one checked value into what the packer takes.
_STEPS = {
    "ptr": """
                if {name} is None:
                    {name} = 0
                else:
                    here = {name}.get_device()
                    if device is not None and here != device{or_wrong_dtype}:
                        raise ValueError
                    device, {name} = here, {name}.data_ptr()
""",
    "tensor_map": """
                if type({name}) is TensorMap:
                    here = {name}.tensor.get_device()
                    if device is not None and here != device:
                        raise ValueError
                    device, {name} = here, {name}.encoded
                else:
                    {name} = bytes_of({name})
""",
    "bf16": """
                {name} = bf16_bits({name})
""",
}
_UNPACK = """
                [{names}] = {whole}
                if not ({types_are_known}):
                    raise TypeError
"""
_NEW_OR_WRONG = (
    *(TypeError, ValueError, LookupError, AttributeError),
    *(OverflowError, RuntimeError, struct.error),
)


class FastLaunches:
    """Makes a kernel's launches: `bind(shape, packed_shape)` returns one.

    `checked_launch` must pass what it has checked to `learn`, and fill in `functions`, by device.
    """

    def __init__(
        self, signature: Signature, functions: Mapping[int, Function], checked_launch: Launch
    ) -> None:
        code, params = _generate(signature)
        self._known: list[set[type]] = [set() for _ in params]
        self.pack = packer(packing_of(signature)).pack
        scope: dict[str, Any] = {
            **{f"{name}_types": types for name, types in zip(params, self._known, strict=True)},
            **{f"{name}_dtype": dtype_of(param) for name, param in params.items()},
            "is_dynamo_compiling": is_dynamo_compiling,
            "current_device": torch.cuda.current_device,
            "bf16_bits": bf16_bits,
            "bytes_of": bytes_of,
            "TensorMap": TensorMap,
            "pack": self.pack,
            "functions": functions,
            "checked_launch": checked_launch,
            "NEW_OR_WRONG": _NEW_OR_WRONG,
        }
        exec(code, scope)
        self.bind: Callable[[Shape, bytes], Launch] = scope["bind"]

    def learn(self, values: Sequence[object]) -> None:
        """Note the types of valid arguments, each of which is followed by its fields."""
        for types, value in zip(self._known, values, strict=True):
            types.add(type(value))


@functools.lru_cache(256)
def _generate(signature: Signature) -> tuple[CodeType, dict[str, Param]]:
    """Return the code of `bind`, and the variable of each parameter and field, in their order."""
    params: dict[str, Param] = {}

    def unpack(whole: str, fields: Signature) -> str:
        names = [f"{whole}_{at}" for at in range(len(fields))]  # none of the manifest's text
        known = " and ".join(f"type({name}) in {name}_types" for name in names) or "True"
        steps = _UNPACK.format(names=", ".join(names), whole=whole, types_are_known=known)
        for name, param in zip(names, fields, strict=True):
            params[name] = param
            if param.type == "struct":
                steps += unpack(name, param.fields)
            else:
                dtype = f" or {name}.dtype is not {name}_dtype" if param.points_to else ""
                steps += _STEPS.get(param.type, "").format(name=name, or_wrong_dtype=dtype)
        return steps

    steps = unpack("arguments", signature)
    values = "".join(f"{name}, " for name, param in params.items() if param.type != "struct")
    return compile(_BIND.format(steps=steps, values=values), "<string>", "exec"), params
