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
    """A module that is ready, on its way, or has failed."""

    def __init__(self, acquisition: Acquisition) -> None:
        self._acquisition = acquisition
        self._kernels: Any = None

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
        """True when the module is ready, False after `timeout` seconds; raises if it failed."""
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
        """A cached property in effect, but one that `torch.compile` can see through."""
        if self._kernels is None:
            from kernelpkg.runtime.launcher import Kernels  # brings torch and the CUDA driver

            self._kernels = Kernels(self._acquisition)

    def load(self) -> Any:
        """A `library` module, as a `tvm_ffi.Module`."""
        from kernelpkg.runtime.library import load_library  # brings tvm-ffi

        return load_library(self._acquisition.require())


def get(
    module: str | os.PathLike[str], *, device: "int | str | torch.device | None" = None
) -> Module:
    """Find a module's bundle for a GPU, by default the current one.

    Returns at once, so it is safe at import time. On a miss, a background process downloads the
    bundle or else builds it, unless KERNELPKG_ON_MISS says otherwise.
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
