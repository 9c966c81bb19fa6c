"""`kernelpkg.get()`, and the handle that it returns."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.errors import InputError
from kernelpkg.runtime import torch_state
from kernelpkg.runtime.acquire import Acquisition, ModuleState, acquire

if TYPE_CHECKING:
    import torch

    from kernelpkg.runtime.launcher import Kernels


class Module:
    """A module from `get()`. Its `state` is "ready", "pending" or "failed"."""

    def __init__(self, acquisition: Acquisition) -> None:
        self._acquisition = acquisition
        self._kernels: Any = None
        self._library: Any = None

    def __repr__(self) -> str:
        return f"<kernelpkg.Module {self.name}: {self.state}>"

    @property
    def name(self) -> str:
        return self._acquisition.name

    @property
    def state(self) -> ModuleState:
        return self._acquisition.state

    @property
    def ready(self) -> bool:
        return self.state == "ready"

    @property
    def reason(self) -> str | None:
        """Why the module is not ready, or None if it is."""
        return self._acquisition.reason

    def wait(self, timeout: float | None = None) -> bool:
        """Return True once the module is ready, or False after `timeout` seconds (None: never).

        Raises KernelpkgError if the module has failed.
        """
        return self._acquisition.wait(timeout)

    @property
    def path(self) -> Path:
        """The bundle's folder, whose files have been verified."""
        return self._acquisition.require().path

    @property
    def kernels(self) -> "Kernels":
        """A `cubin` module's kernels: `module.kernels.NAME[grid, block](*arguments)`."""
        self._bind_kernels()
        return self._kernels  # type: ignore[no-any-return]

    @torch_state.untraced
    def _bind_kernels(self) -> None:
        """Make `_kernels` once. `torch.compile` cannot trace a `cached_property`."""
        if self._kernels is None:
            from kernelpkg.runtime.launcher import Kernels  # brings torch and the CUDA driver

            self._kernels = Kernels(self._acquisition)

    def load(self) -> Any:
        """Load a `library` module, and return it as a `tvm_ffi.Module`.

        Of a `torch` module, return the Python module that it defines, or else `torch.ops`.
        """
        self._bind_library()
        return self._library

    @torch_state.untraced
    def _bind_library(self) -> None:
        if (entry := self._acquisition.require()).bundle.kind == "torch":
            from kernelpkg.runtime.torch_extension import load_extension  # brings torch

            self._library = load_extension(entry)
        else:
            from kernelpkg.runtime.library import load_library  # brings tvm-ffi

            self._library = load_library(entry)


def get(
    module: str | os.PathLike[str], *, device: "int | str | torch.device | None" = None
) -> Module:
    """Return a `Module` at once. On a miss, a background process downloads or builds it.

    KERNELPKG_ON_MISS can make a miss wait or raise instead. A bad module or setting always raises.

    Args:
        module: A built-in name, a manifest or its folder, `name==version` or `flashinfer/NAME`.
        device: The GPU, as an index, "cuda:1" or a `torch.device`. By default, the current one.
    """
    return Module(acquire(module_text(module), device_index(device)))


def module_text(module: object) -> str:
    if not isinstance(module, str | os.PathLike):
        raise InputError(f"{module!r:.100} is not a module", "pass a name or a path")
    return str(os.fspath(module))


def device_index(device: "int | str | torch.device | None" = None) -> int:
    match = re.fullmatch(r"(?:cuda:)?([0-9]+)|cuda|None", str(device))
    if not match:
        raise InputError(f"{device!r} is not a CUDA device", 'pass an index, or one like "cuda:1"')
    if match[1]:
        return int(match[1])
    return int(sys.modules["torch"].cuda.current_device()) if torch_state.has_started_cuda() else 0
