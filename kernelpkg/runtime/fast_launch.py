"""A fast launch, for a call whose argument types have been checked before.

A loop over the arguments would cost more than the driver does, so a function is generated for each
signature. It hands any new or wrong call to the checked launch, before anything is launched.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import LaunchError
from kernelpkg.model.signature import Signature
from kernelpkg.runtime.driver import Function, Shape

Launch = Callable[..., None]

_BIND = """
def bind(shape, packed_shape):
    def launch(*arguments):
        if not is_dynamo_compiling():
            try:
                [{names}] = arguments
                if not ({types_are_known}):
                    raise TypeError
                device = None
                {pointers}
                function = functions[device]
                frame = function.idle.pop()
                pack_into(frame.memory, 0, {names}packed_shape, function.stream())
            except NEW_OR_WRONG:
                pass
            else:
                if status := function.launch(frame):
                    raise failure(function, shape, status)
                return
        checked_launch(shape, *arguments)

    return launch
"""
_POINTER = """
                if {name} is None:
                    {name} = 0
                else:
                    here = {name}.get_device()
                    if device is not None and here != device:
                        raise ValueError
                    device, {name} = here, {name}.data_ptr()
"""
_NEW_OR_WRONG = TypeError, ValueError, LookupError, OverflowError, RuntimeError, struct.error


def binder(
    signature: Signature,
    pack_into: Callable[..., None],
    known: Sequence[set[type]],
    functions: Mapping[int, Function],
    checked_launch: Launch,
    failure: Callable[[Function, Shape, int], LaunchError],
) -> Callable[[Shape, bytes], Launch]:
    """Return a function that takes a shape and its packed form, and returns a launch.

    `checked_launch` fills in `known`, each parameter's valid types, and `functions`, by device.
    """
    names = [f"argument{at}" for at in range(len(signature))]
    pointers = [name for name, param in zip(names, signature, strict=True) if param.type == "ptr"]
    source = _BIND.format(
        names="".join(f"{name}, " for name in names),
        types_are_known=" and ".join(f"type({name}) in {name}_types" for name in names) or "True",
        pointers="".join(_POINTER.format(name=name) for name in pointers),
    )
    scope: dict[str, Any] = {
        **{f"{name}_types": types for name, types in zip(names, known, strict=True)},
        "is_dynamo_compiling": is_dynamo_compiling,
        "pack_into": pack_into,
        "functions": functions,
        "checked_launch": checked_launch,
        "failure": failure,
        "NEW_OR_WRONG": _NEW_OR_WRONG,
    }
    exec(source, scope)  # none of the manifest's text is in it
    bind: Callable[[Shape, bytes], Launch] = scope["bind"]
    return bind
