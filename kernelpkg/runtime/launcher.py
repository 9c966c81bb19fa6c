"""`module.kernels.NAME[grid, block](*arguments)`.

The first call with each set of argument types is fully checked. Later ones use `fast_launch`.
"""

import functools
from collections.abc import Sequence
from typing import Any

from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import InputError, LaunchError
from kernelpkg.model.signature import format_signature
from kernelpkg.model.user_toml import nearest
from kernelpkg.runtime import driver, launch_op
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.arguments import check_types, device_of, plain_values
from kernelpkg.runtime.fast_launch import FastLaunches, Launch
from kernelpkg.runtime.frame import SHAPE
from kernelpkg.runtime.function import Function
from kernelpkg.runtime.shapes import (
    MOST_BLOCKS,
    MOST_THREADS,
    Options,
    Shape,
    check_whole_clusters,
    plain_shape,
    shape_of,
)

_PLAIN = Options()
_pack_shape = SHAPE.pack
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
                "use module.path" if bundle.kind == "files" else "use module.load()",
            )
        vars(self).update({name: Kernel(acquisition, name) for name in bundle.kernels})

    def __getattr__(self, name: str) -> "Kernel":
        raise NoSuchKernelError(f"there is no kernel {name!r}", nearest(name, vars(self)))

    def __repr__(self) -> str:
        return f"<kernels {', '.join(vars(self))}>"


class Kernel:
    """One kernel. `kernel[grid, block]` or `kernel[grid, block, shared_bytes]` is its launcher.

    `kernel.overlapping` is short for `kernel.options(overlap=True)`.
    """

    def __init__(self, acquisition: Acquisition, name: str, options: Options = _PLAIN) -> None:
        self._acquisition = acquisition
        self._name = name
        self._options = options
        self._signature = acquisition.require().bundle.kernels[name].params
        self._functions: dict[int, Function] = {}
        self._fast = FastLaunches(self._signature, self._functions, self._checked)
        self._launches: dict[object, Launch] = {}
        self._variants: dict[object, Kernel] = {}  # by the arguments of `options`
        self._number = launch_op.register(self)
        self.overlapping: Kernel = (
            self if options.overlap else Kernel(acquisition, name, options._replace(overlap=True))
        )

    def __repr__(self) -> str:
        return f"<kernel {format_signature(self._name, self._signature)}>"

    def __call__(self, *_arguments: object) -> None:
        raise LaunchError(
            f"{self._name} was called with no grid and block",
            f"write {self._name}[grid, block](...)",
        )

    def options(
        self,
        *,
        cluster: int | Sequence[int] | None = None,
        overlap: bool | None = None,
        cooperative: bool | None = None,
    ) -> "Kernel":
        """Return this kernel, to be launched in another way. None leaves an option as it is.

        Args:
            cluster: The blocks in each cluster, as an integer or a tuple of up to three.
            overlap: Use programmatic dependent launch where the GPU has it. The kernel may start
                early, so it must call `cudaGridDependencySynchronize()` before it touches memory.
            cooperative: Run all blocks at once, so that the kernel may synchronize its grid.
        """
        asked = tuple(cluster) if isinstance(cluster, list) else cluster, overlap, cooperative
        if not is_dynamo_compiling():
            try:
                return self._variants[asked]
            except (KeyError, TypeError):
                pass
        if is_dynamo_compiling() or launch_op.is_symbolic(asked):
            return launch_op.Traced(self._number, *asked)  # type: ignore[return-value]
        options = self._options.changed(
            self._name, cluster, overlap=overlap, cooperative=cooperative
        )
        return self._variants.setdefault(asked, Kernel(self._acquisition, self._name, options))

    def __getitem__(self, index: Any) -> Launch:
        if is_dynamo_compiling():
            return launch_op.Traced(self._number)[index]
        try:
            launch = self._launches.get(index)
        except TypeError:  # it holds a list or a symbolic size
            launch = None
        return launch or self._bind(index)

    def _bind(self, index: Any) -> Launch:
        plain: Shape | None
        grid, block = index if type(index) is tuple and len(index) == 2 else (None, None)
        if (  # the commonest form, in half the time of the general checks
            type(grid) is type(block) is int
            and 0 < grid <= MOST_BLOCKS
            and 0 < block <= MOST_THREADS
        ):
            shape = plain = grid, 1, 1, block, 1, 1, 0
        else:
            plain = plain_shape(index)
            if not plain and launch_op.is_symbolic(index):
                return launch_op.Traced(self._number)[index]
            shape = plain or shape_of(self._name, index)
            if 0 in shape[:3]:
                return functools.partial(self._checked, shape)
        if cluster := self._options.cluster:
            check_whole_clusters(self._name, shape, cluster)
        launch = self._fast.bind(shape, _pack_shape(*shape))
        if plain and type(index) is tuple:
            if len(self._launches) >= _MOST_REMEMBERED:
                self._launches.clear()
            self._launches[index] = launch
        return launch

    def _checked(self, shape: Shape, *arguments: Any) -> None:
        """Launch with every check, and record the types and the function for the fast launch."""
        if is_dynamo_compiling() or launch_op.is_symbolic(arguments):
            launch_op.Traced(self._number)[shape[:3], shape[3:6], shape[6]](*arguments)
            return
        checked = check_types(self._name, self._signature, arguments)
        values = plain_values(self._name, self._signature, checked)
        if (device := device_of(self._name, self._signature, checked)) is None:
            device = driver.current_device()
        self._fast.learn([given.value for given in checked])
        if device not in self._functions:
            acquisition = self._acquisition.on_device(device)
            self._functions[device] = Function(acquisition, self._name, device, self._options)
        if 0 in shape[:3]:
            return
        function = self._functions[device]
        packed = self._fast.pack(*values, _pack_shape(*shape), function.stream(device))
        if status := function.submit(packed):
            raise function.failure(shape, status)


def load_kernel(acquisition: Acquisition, name: str, device: int) -> Function:
    return Function(acquisition, name, device, _PLAIN)
