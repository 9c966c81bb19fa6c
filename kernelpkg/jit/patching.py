"""Replace a function of another package, in every module of it that has imported the function."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any


def imported_modules(package: str) -> Iterator[ModuleType]:
    """Yield the modules of a top-level package that have been imported."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and module is not None:
            yield module


def replace_function(owner: ModuleType, name: str, wrap: Callable[[Any], Any]) -> None:
    """Replace `owner.name` with `wrap(original)`, unless it is missing or already replaced."""
    if (original := vars(owner).get(name)) is None or hasattr(original, "kernelpkg"):
        return
    replacement = wrap(original)
    replacement.kernelpkg = True
    for attribute in ("cache_clear", "cache_info"):
        if hasattr(original, attribute):
            setattr(replacement, attribute, getattr(original, attribute))
    for module in imported_modules(owner.__name__.partition(".")[0]):
        if vars(module).get(name) is original:
            setattr(module, name, replacement)
