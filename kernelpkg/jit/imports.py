"""Acting when FlashInfer is imported, without causing it: engines set its folders first."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple


class Steps(NamedTuple):
    before: Callable[[], None]
    after: Callable[[], None]


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, steps: Steps) -> None:
        self._loader = loader
        self._steps = steps

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._steps.before()
        self._loader.exec_module(module)
        self._steps.after()


class _Watcher:
    def __init__(self) -> None:
        self.steps: dict[str, Steps] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.steps or name in self._finding or name in sys.modules:
            return None
        self._finding.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._finding.discard(name)
        if spec is None or spec.loader is None:
            return None
        spec.loader = _Loader(spec.loader, self.steps[name])
        found: ModuleSpec = spec
        return found


WATCHER = _Watcher()


def around_import(
    name: str, after: Callable[[], None], before: Callable[[], None] = lambda: None
) -> None:
    """Run `before` and `after` around a module's import. If that is past, run `after` now."""
    WATCHER.steps[name] = Steps(before, after)
    if WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, WATCHER)
    if name in sys.modules:
        after()


def flashinfer_modules() -> Iterator[ModuleType]:
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "flashinfer" and module is not None:
            yield module


def replace_function(owner: ModuleType, name: str, wrap: Callable[[Any], Any]) -> None:
    """Wrap a function, if `owner` has it, there and wherever FlashInfer has imported it."""
    if (original := vars(owner).get(name)) is None or hasattr(original, "kernelpkg"):
        return
    replacement = wrap(original)
    replacement.kernelpkg = True
    for attribute in ("cache_clear", "cache_info"):
        if hasattr(original, attribute):
            setattr(replacement, attribute, getattr(original, attribute))
    for module in flashinfer_modules():
        if vars(module).get(name) is original:
            setattr(module, name, replacement)
