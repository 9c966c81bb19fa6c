"""A gate says whether a module's fast path is in use. All switches of a module share one.

It opens only after the module has loaded, and never during a graph capture. In a single process it
opens by itself. If that process becomes one of several ranks, it closes, and only `agree()` opens
it. It has no thread and no lock, so it changes only within a call, and it survives a `fork`.
"""

import os
import time
from collections.abc import Sized
from typing import Any

from kernelpkg import log
from kernelpkg.errors import KernelpkgError
from kernelpkg.host import probe
from kernelpkg.runtime import torch_state
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.module import device_index

_POLL = 0.001  # looking at a job takes tens of microseconds, too long for every call
_ALWAYS, _NEVER = (True,), ()

gates: list["Gate"] = []  # never removed, so that garbage collection cannot make ranks disagree


class Gate:
    def __init__(
        self, name: str, source: Acquisition | KernelpkgError, auto: bool, device: int | None = None
    ) -> None:
        """`source` is an error if the module cannot be had. `device` None is the current one."""
        self.name = name
        self.auto = auto
        self.is_open = False
        self._device = device
        self._by_itself = False
        self._objection = ""  # why the last `agree()` left it closed
        self._capture: Any = None  # a stream that was seen capturing the fallback
        self._next_poll = 0.0
        self._logged: set[str] = set()
        self.renew(source)
        self._was_hit = bool(self.acquisition and self.acquisition.entry)

    def renew(self, source: Acquisition | KernelpkgError) -> None:
        self.acquisition = source if isinstance(source, Acquisition) else None
        self.error = None if isinstance(source, Acquisition) else source
        self._alarm: Sized = _ALWAYS  # while this is empty, `review` does nothing

    @property
    def reason(self) -> str | None:
        """Return why the gate is closed, or None."""
        if self.is_open:
            return None
        if self.error or not self.acquisition:
            return str(self.error)
        if reason := self.acquisition.reason or self._objection:
            return reason
        if torch_state.is_one_of_several():
            return "it is ready, and among several ranks only kernelpkg.agree() switches"
        if not self.auto:
            return "it is ready, and with auto=False only kernelpkg.agree() switches"
        return "it is ready, and the next call outside a graph capture will switch"

    @torch_state.untraced
    def review(self) -> None:
        """Open or close the gate if that is due. Call this before each read of `is_open`."""
        if self._alarm:
            self._review()

    def load(self) -> str | None:
        """Load the module if it is ready, and return the identity of its sources."""
        if self.error or not self.acquisition:
            return None
        try:
            device = device_index(self._device)
            self.acquisition = self.acquisition.on_device(device)
            if self.acquisition.state != "ready":
                return None
            _load(self.acquisition, device)
        except KernelpkgError as error:
            self.error = error
        except Exception as error:  # the server must go on, and no rank be left waiting
            self.error = KernelpkgError(f"cannot load {self.name}: {error!r}")
        return None if self.error else self.acquisition.require().bundle.sources_id

    def close(self, objection: str) -> None:
        self.is_open = self._by_itself = False
        self._objection = objection
        self._alarm = _ALWAYS

    def open(self) -> None:
        if not self.is_open:
            log.info(f"{self.name} is on its fast path")
        self._by_itself = not torch_state.is_one_of_several()
        self._objection = ""
        self.is_open = True
        self._alarm = torch_state.groups_to_come()

    def _review(self) -> None:
        capture = torch_state.capturing_stream()
        if capture is None and self._capture and torch_state.is_capturing(self._capture):
            capture = self._capture  # in another thread
        self._capture = capture
        if self.is_open:
            if capture is None:
                self._stay_open_if_alone()
            return
        if self.acquisition and not self.acquisition.entry and time.monotonic() < self._next_poll:
            return
        on_its_own = self.auto and not torch_state.is_one_of_several()
        # A hit may open even within a capture, since no earlier call used the fallback.
        if on_its_own and (capture is None or self._was_hit) and self.load():
            self.open()
            return
        self._was_hit = False
        self._next_poll = time.monotonic() + _POLL
        state = "failed" if self.error or not self.acquisition else self.acquisition.state
        if state != "pending" and (state == "failed" or not on_its_own):
            self._alarm = _NEVER
        if (cause := f"{state} {self._objection}") not in self._logged:
            self._logged.add(cause)
            log.warn(f"{self.name} is on its fallback: {self.reason}")

    def _stay_open_if_alone(self) -> None:
        if self._by_itself and torch_state.is_one_of_several():
            self.close("")
            self._review()
        else:
            self._alarm = torch_state.groups_to_come()

    def _serves(self, other: Acquisition) -> bool:
        """Return True if `other` is for this gate's module, and its sources have not changed."""
        if self.acquisition is None or _request(self.acquisition) != _request(other):
            return False
        sources, entry = other.spec.sources, self.acquisition.entry
        return not (sources and entry and sources.differences(entry.bundle.inputs))


def gate_for(acquisition: Acquisition, auto: bool = True, device: int | None = None) -> Gate:
    """Return the module's gate. It is shared, so a switch made after `agree()` follows it."""
    for gate in gates:
        is_alike = gate.auto == auto and (gate._device is None) == (device is None)
        if is_alike and gate._serves(acquisition):
            if not gate.is_open:
                gate.renew(acquisition)
            return gate
    gates.append(gate := Gate(acquisition.name, acquisition, auto, device))
    return gate


def _request(acquisition: Acquisition) -> object:
    return acquisition.spec, acquisition.settings, acquisition.host and acquisition.host.arch


def _load(acquisition: Acquisition, device: int) -> None:
    entry = acquisition.require()
    if entry.bundle.kind == "cubin" and _has_gpu():
        from kernelpkg.runtime.launcher import load_kernel  # brings torch and the CUDA driver

        for name in entry.bundle.kernels:
            load_kernel(acquisition, name, device)
    elif entry.bundle.kind == "library":
        from kernelpkg.runtime.library import load_library

        load_library(entry)
    elif entry.bundle.kind == "torch":
        from kernelpkg.runtime.torch_extension import load_extension

        load_extension(entry)


def _has_gpu() -> bool:
    """Return True if there is a real GPU to load onto, and not only a declared one."""
    return bool(probe.visible_gpus()) or torch_state.has_started_cuda()


def _review_after_fork() -> None:
    """Make each gate check again. The child may be a rank, though its parent was not."""
    for gate in gates:
        gate._alarm = _ALWAYS
        gate._capture = None


os.register_at_fork(after_in_child=_review_after_fork)
