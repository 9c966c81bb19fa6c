"""`module.kernels.NAME[grid, block](*arguments)`.

A launch costs a few microseconds of host time, so its path does as little as it can: types are
checked once for each mix of them, `struct` checks the ranges as it packs, and the reason for a
failure is worked out only after it.
"""

import functools
import struct
from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import InputError, LaunchError
from kernelpkg.model.signature import format_signature
from kernelpkg.model.typed import nearest
from kernelpkg.runtime import driver, launch_op
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.arguments import (
    Layout,
    Params,
    check_values,
    layout_of,
    packer,
    plain_shape,
    shape_of,
)
from kernelpkg.runtime.driver import Function, Shape

Launch = Callable[..., None]


class NoSuchKernelError(LaunchError, AttributeError):
    """An AttributeError too, so that `hasattr` works."""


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
    """`kernel[grid, block]` or `kernel[grid, block, shared_bytes]` gives a function to call."""

    def __init__(self, acquisition: Acquisition, name: str, overlap: bool = False) -> None:
        self._acquisition = acquisition
        self._name = name
        self._overlap = overlap
        self._signature = acquisition.require().bundle.kernels[name].params
        self._pack = packer(self._signature).pack_into
        self._layouts: dict[tuple[type, ...], Layout] = {}
        self._functions: dict[int, Function] = {}
        self._idle: list[Params] = []  # a launch takes one out, so no two threads share one
        self._number = launch_op.register(self)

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
        if shape := plain_shape(index):
            return functools.partial(self._launch, shape)
        if launch_op.is_symbolic(index):
            return functools.partial(launch_op.record, self._number, index)
        return functools.partial(self._launch, shape_of(self._name, index))

    @functools.cached_property
    def overlapping(self) -> "Kernel":
        """This kernel under programmatic dependent launch, on the GPUs that have it (9.0 on).

        It may start before the previous kernel of its stream ends, so it must call
        `cudaGridDependencySynchronize()` before it touches memory.
        """
        return Kernel(self._acquisition, self._name, overlap=True)

    def _launch(self, shape: Shape, *arguments: Any) -> None:
        if is_dynamo_compiling():  # the brackets were outside the compiled function
            return launch_op.record(self._number, (shape[:3], shape[3:6], shape[6]), *arguments)
        types = (*map(type, arguments),)
        if (layout := self._layouts.get(types)) is None:
            if launch_op.is_symbolic(arguments):
                return launch_op.record(self._number, (shape[:3], shape[3:6], shape[6]), *arguments)
            layout = self._layouts[types] = layout_of(self._name, self._signature, arguments)
        tensors, nulls = layout
        values = [*arguments]
        try:
            params = self._idle.pop()
        except IndexError:
            params = Params(len(values))
        try:
            device = arguments[tensors[0]].get_device() if tensors else None
            for at in tensors:
                tensor = arguments[at]
                on_device = tensor.is_cuda and tensor.get_device() == device
                values[at] = tensor.data_ptr() if on_device else None  # which cannot be packed
            for at in nulls:
                values[at] = 0
            self._pack(params.values, 0, *values)
        except (struct.error, OverflowError, RuntimeError):
            check_values(self._name, self._signature, arguments)
            raise
        if device is None:
            device = driver.current_device()
        function = self._functions.get(device) or self._load(device)
        if shape[0] and shape[1] and shape[2]:
            if status := driver.launch(function, shape, device, params.address, self._overlap):
                raise self._failure(function, shape, status)
            self._idle.append(params)
        return None

    def _load(self, device: int) -> Function:
        function = load_kernel(self._acquisition.on_device(device), self._name, device)
        self._functions[device] = function
        return function

    def _failure(self, function: Function, shape: Shape, status: Any) -> LaunchError:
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


def load_kernel(acquisition: Acquisition, name: str, device: int) -> Function:
    file = acquisition.require().bundle.kernels[name].file
    return driver.load_function(acquisition.images[file], name, device)
