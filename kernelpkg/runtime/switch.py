"""`kernelpkg.switch()`: a function that uses a fallback until a module is ready."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Generic, ParamSpec, TypeVar

from kernelpkg.errors import InputError, MissError
from kernelpkg.runtime.acquire import acquire
from kernelpkg.runtime.gate import Gate, gate_for
from kernelpkg.runtime.module import Module, device_index, module_text
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import is_provided

if TYPE_CHECKING:
    from kernelpkg.runtime.launcher import Kernels

P = ParamSpec("P")
R = TypeVar("R")

builtin_switches: list["BuiltinSwitch"] = []


class Switch(Generic[P, R]):
    """A function from `switch()`. Call it as you would call `fast` or `fallback`."""

    def __init__(self, gate: Gate, fast: Callable[P, R], fallback: Callable[P, R]) -> None:
        self._gate = gate
        self._fast = fast
        self._fallback = fallback

    def __repr__(self) -> str:
        return f"<kernelpkg.Switch {self._gate.name}: {'fast' if self.is_fast else 'fallback'}>"

    def __deepcopy__(self, _memo: object) -> "Switch[P, R]":
        return self  # so that `agree()` also reaches a copy of a model

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        gate = self._gate
        gate.review()
        path = self._fast if gate.is_open else self._fallback
        return path(*args, **kwargs) if kwargs else path(*args)  # type: ignore[call-arg]

    @property
    def is_fast(self) -> bool:
        """True if calls take the fast path. Reading this never switches."""
        return self._gate.is_open

    @property
    def reason(self) -> str | None:
        """Why it is on the fallback, or None if it is not."""
        return self._gate.reason


def switch(
    module: str | os.PathLike[str] | Module,
    *,
    fast: Callable[P, R],
    fallback: Callable[P, R],
    auto: bool = True,
) -> Switch[P, R]:
    """Return a function that calls `fallback` until `module` has loaded, and then `fast`.

    Args:
        module: What `get()` takes or returns. As there, nothing waits and CUDA is not started.
        fast: The function that uses the module.
        fallback: A function with the same parameters that works without the module.
        auto: If False, only `agree()` switches. Among several ranks that is always so.
    """
    for role, path in (("fast", fast), ("fallback", fallback)):
        if not callable(path):
            raise InputError(f"{role} must be a function, not {path!r:.100}", "pass it uncalled")
    if isinstance(module, Module):
        return Switch(gate_for(module._acquisition, auto), fast, fallback)
    name, is_label, _ = (text := module_text(module)).partition("==")
    if is_label and is_provided(name):
        raise InputError(
            f"{text} is a published version, which the installed package would not load",
            f"switch on {name}; a lock file pins its version",
        )
    return Switch(_acquire_gate(text, auto), fast, fallback)


class BuiltinSwitch:
    """A built-in op's switch. To keep imports cheap, it gets a GPU's module only on first use."""

    def __init__(self, module: str) -> None:
        self._module = module
        self._gates: dict[int, Gate] = {}
        self._kernels: dict[int, Kernels] = {}
        builtin_switches.append(self)

    def is_fast(self, device: int) -> bool:
        """Return True if a call on `device`, from `tensor.get_device()`, takes the fast path."""
        if device < 0:
            return False
        gate = self._gates.get(device) or self.gate(device)
        gate.review()
        return gate.is_open

    def kernels(self, device: int) -> "Kernels":
        """Return the module's kernels for `device`, or raise if it is not ready."""
        if device not in self._kernels:
            self._kernels[device] = self.module(device).kernels
        return self._kernels[device]

    def module(self, device: int) -> Module:
        gate = self.gate(device)
        if gate.acquisition is None:
            raise MissError(f"{self._module} is not available: {gate.reason}")
        return Module(gate.acquisition)

    def gate(self, device: int) -> Gate:
        if device not in self._gates:
            self._gates[device] = _acquire_gate(self._module, True, device)
        return self._gates[device]


def _acquire_gate(module: str, auto: bool, device: int | None = None) -> Gate:
    try:
        return gate_for(acquire(module, device_index(device)), auto, device)
    except MissError as error:
        if load_settings().on_miss == "error":
            raise
        return Gate(module, error, auto)  # the wait ended in failure, so use the fallback
