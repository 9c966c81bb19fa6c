"""Run code when a module is imported, without importing it: engines set variables first."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple


class _Steps(NamedTuple):
    before: list[Callable[[], None]]
    after: list[Callable[[], None]]


class _Loader:
    """Wraps a module's loader until the module runs."""

    def __init__(self, loader: Any, steps: _Steps) -> None:
        self._loader = loader
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        for step in self._steps.before:
            step()
        self._loader.exec_module(module)
        for step in self._steps.after:
            step()


class _Finder:
    def __init__(self) -> None:
        self.steps: dict[str, _Steps] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.steps or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.steps[name])  # type: ignore[assignment]
        return spec


FINDER = _Finder()


def before_import(name: str, step: Callable[[], None]) -> None:
    """Call `step` just before the module `name` runs, unless it has run already."""
    _add(step, _steps_of(name).before)


def after_import(name: str, step: Callable[[], None]) -> None:
    """Call `step` once the module `name` has run, which may be now."""
    _add(step, _steps_of(name).after)
    if name in sys.modules:
        step()


def _steps_of(name: str) -> _Steps:
    if FINDER not in sys.meta_path:
        sys.meta_path.insert(0, FINDER)
    return FINDER.steps.setdefault(name, _Steps([], []))


def _add(step: Callable[[], None], steps: list[Callable[[], None]]) -> None:
    if step not in steps:
        steps.append(step)
