"""`module.kernels.NAME[grid, block](*arguments)`.

The first call with each set of argument types is fully checked. Later ones use `fast_launch`.
"""

import functools
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import InputError, LaunchError
from kernelpkg.model.signature import format_signature
from kernelpkg.model.user_toml import nearest
from kernelpkg.runtime import driver, launch_op
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.arguments import (
    check_types,
    check_values,
    packer,
    plain_shape,
    plain_values,
    shape_of,
)
from kernelpkg.runtime.driver import SHAPE, SHAPE_AND_STREAM, Function, Shape
from kernelpkg.runtime.fast_launch import Launch, binder

_MOST_REMEMBERED = 256  # shapes for each kernel


class NoSuchKernelError(LaunchError, AttributeError):
    """An unknown kernel. It is also an AttributeError, so that `hasattr` works."""


class Kernels:
    """A ready `cubin` module's kernels, as attributes. Nothing starts CUDA before a launch."""

    def __init__(self, acquisition: Acquisition) -> None:
        bundle = acquisition.require().bundle
        if bundle.kind != "cubin":
            raise InputError(
                f"{bundle.name} is a {bundle.kind} module, which declares no kernels",
                "use module.load()" if bundle.kind == "library" else "use module.path",
            )
        vars(self).update({name: Kernel(acquisition, name) for name in bundle.kernels})

    def __getattr__(self, name: str) -> "Kernel":
        raise NoSuchKernelError(f"there is no kernel {name!r}", nearest(name, vars(self)))

    def __repr__(self) -> str:
        return f"<kernels {', '.join(vars(self))}>"


class Kernel:
    """One kernel. `kernel[grid, block]` or `kernel[grid, block, shared_bytes]` is its launcher.

    `kernel.overlapping` uses programmatic dependent launch where the GPU has it. The kernel may
    then start early, so it must call `cudaGridDependencySynchronize()` before it touches memory.
    """

    def __init__(self, acquisition: Acquisition, name: str, overlap: bool = False) -> None:
        self._acquisition = acquisition
        self._name = name
        self._overlap = overlap
        self._signature = acquisition.require().bundle.kernels[name].params
        self._types: list[set[type]] = [set() for _ in self._signature]
        self._functions: dict[int, Function] = {}
        self._pack = packer(self._signature, SHAPE_AND_STREAM).pack_into
        self._bind_fast = binder(
            self._signature, self._pack, self._types, self._functions, self._checked, self._failure
        )
        self._launches: dict[object, Launch] = {}
        self._number = launch_op.register(self)
        self.overlapping: Kernel = self if overlap else Kernel(acquisition, name, overlap=True)

    def __repr__(self) -> str:
        return f"<kernel {format_signature(self._name, self._signature)}>"

    def __call__(self, *_arguments: object) -> None:
        raise LaunchError(
            f"{self._name} was called with no grid and block",
            f"write {self._name}[grid, block](...)",
        )

    def __getitem__(self, index: Any) -> Launch:
        if is_dynamo_compiling():
            return functools.partial(launch_op.record, self._number, index)
        try:
            launch = self._launches.get(index)
        except TypeError:  # it holds a list or a symbolic size
            launch = None
        return launch or self._bind(index)

    def _bind(self, index: Any) -> Launch:
        plain = plain_shape(index)
        if not plain and launch_op.is_symbolic(index):
            return functools.partial(launch_op.record, self._number, index)
        shape = plain or shape_of(self._name, index)
        if _is_empty(shape):
            return functools.partial(self._checked, shape)
        launch = self._bind_fast(shape, SHAPE.pack(*shape))
        if plain and type(index) is tuple:
            if len(self._launches) >= _MOST_REMEMBERED:
                self._launches.clear()
            self._launches[index] = launch
        return launch

    def _checked(self, shape: Shape, *arguments: Any) -> None:
        """Launch with every check, and record the types and the function for the fast launch."""
        if is_dynamo_compiling() or launch_op.is_symbolic(arguments):
            launch_op.record(self._number, (shape[:3], shape[3:6], shape[6]), *arguments)
            return
        check_types(self._name, self._signature, arguments)
        check_values(self._name, self._signature, arguments)
        for types, argument in zip(self._types, arguments, strict=True):
            types.add(type(argument))
        tensor = next((a for a in arguments if isinstance(a, Tensor)), None)
        device = driver.current_device() if tensor is None else tensor.get_device()
        if device not in self._functions:
            acquisition = self._acquisition.on_device(device)
            self._functions[device] = load_kernel(acquisition, self._name, device, self._overlap)
        if _is_empty(shape):
            return
        function = self._functions[device]
        frame = function.take_frame(len(arguments))
        values = plain_values(arguments)
        self._pack(frame.memory, 0, *values, SHAPE.pack(*shape), function.stream())
        if status := function.launch(frame):
            raise self._failure(function, shape, status)

    def _failure(self, function: Function, shape: Shape, status: int) -> LaunchError:
        if shape[6] > function.most_shared_bytes:
            hint = f"this GPU gives it at most {function.most_shared_bytes} bytes of shared memory"
        elif shape[3] * shape[4] * shape[5] > function.most_threads:
            hint = f"its registers or launch bounds allow at most {function.most_threads} threads"
        else:
            hint = "an earlier kernel may be at fault: CUDA_LAUNCH_BLOCKING=1 shows which"
        return LaunchError(
            f"cannot launch {self._name}[{shape[:3]}, {shape[3:6]}, {shape[6]}]: "
            f"{driver.explain(status)}",
            hint,
        )


def _is_empty(shape: Shape) -> bool:
    return not (shape[0] and shape[1] and shape[2])


def load_kernel(
    acquisition: Acquisition, name: str, device: int, overlap: bool = False
) -> Function:
    file = acquisition.require().bundle.kernels[name].file
    return Function(acquisition.images[file], name, device, overlap)
