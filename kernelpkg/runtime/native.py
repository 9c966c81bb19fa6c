"""The native launcher: a built-in module that queues a launch faster than Python can.

It is optional, so nothing here waits, warns or raises for want of it. A process uses it if the
cache has it, and asks for it only once it has launched enough to gain from it.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.errors import HostError, KernelpkgError
from kernelpkg.host.probe import find_host
from kernelpkg.model.bundle import LIBRARY_NAME
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.packing import Packing
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec, builtin_folder, find, read_pins
from kernelpkg.writable import check_folder

Submit = Callable[[bytes], int]

MANIFEST = builtin_folder() / "launcher" / "launcher.toml"
BUSY = 10_000  # launches of one kernel
DRIVER_CALLS = "cuLaunchKernelEx", "cuCtxGetCurrent", "cuCtxPushCurrent_v2", "cuCtxPopCurrent_v2"


class NativeLauncher:
    """Finds and loads the module. It has no thread and no lock; racing calls only repeat work."""

    def __init__(self, is_wanted: bool = True) -> None:
        self._bind: Any = None
        self._has_looked = False
        self._is_wanted = is_wanted
        self._request: Acquisition | None = None

    @property
    def is_loaded(self) -> bool:
        return self._bind is not None

    def review(self, settings: Settings, device: int, is_busy: bool) -> None:
        """Load the module if it can be had at once. If not, and `is_busy`, ask for it."""
        if self._is_wanted and not self.is_loaded:
            try:
                if entry := self._entry(settings, device, is_busy):
                    bind = ctypes.PyDLL(f"{entry.path}/{LIBRARY_NAME}").bind_submit
                    bind.argtypes, bind.restype = [ctypes.py_object], ctypes.py_object
                    self._bind = bind
            except (KernelpkgError, OSError) as error:
                log.debug("launches stay in Python: %s", error)
                self._is_wanted = False

    def bind(
        self,
        library: Any,
        context: int,
        function: int,
        packing: Packing,
        attributes: Sequence[bytes],
    ) -> Submit:
        """Return what queues a function's launches through `library`, the driver's."""
        calls = (ctypes.cast(library[name], ctypes.c_void_p).value for name in DRIVER_CALLS)
        counts = len(packing.starts), len(attributes)
        plan = struct.pack(
            f"=7Q2I{counts[0]}Q", *calls, context, function, packing.size, *counts, *packing.starts
        )
        submit: Submit = self._bind(plan + b"".join(attributes))
        return submit

    def _entry(self, settings: Settings, device: int, is_busy: bool) -> Entry | None:
        if not self._has_looked:
            self._has_looked = True
            host = find_host(settings, device)
            # Not an `Acquisition`, whose miss would start a job and count against a warm start.
            found = look_up(Cache(settings), _spec().on(host), host, read_pins(settings.lock))
            if found.entry:
                return found.entry
        if is_busy and not self._request and _may_ask(settings):
            self._request = Acquisition(_spec(), settings._replace(on_miss="background"), device)
        if self._request and self._request.state != "pending":
            return self._request.require()
        return None


def _spec() -> Spec:
    return find(str(MANIFEST))[0]


def _may_ask(settings: Settings) -> bool:
    """Return False where a job is unwanted, or would warn that the cache cannot be written."""
    if settings.journal or settings.lock or settings.offline or settings.on_miss == "error":
        return False
    with suppress(HostError):
        if folder := Cache(settings).preferred:
            check_folder(folder / "tmp")
            return True
    return False


launcher = NativeLauncher()
