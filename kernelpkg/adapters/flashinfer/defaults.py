"""Generate FlashInfer's default set: the modules that it would put in its wheel for one target."""

import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from kernelpkg.adapters.flashinfer import installed
from kernelpkg.jit.patching import imported_modules

_GENERATOR = re.compile(r"gen_\w+_module")


class Failure(NamedTuple):
    """Stands in the set for a spec whose generator raised, as for want of a download."""

    name: str  # the generator's. FlashInfer keeps one item of each name.
    error: Exception


def default_specs() -> list[Any]:
    """Return the specs for the target that FlashInfer sees, and a Failure for each it cannot make.

    FlashInfer's own function gives only their number, and stops at the first error.
    """
    aot = installed.part("aot")
    specs: list[Any] = []

    def collect(*args: Any, original: Any = aot.gen_all_modules, **options: Any) -> list[Any]:
        specs.extend(original(*args, **options))
        return specs

    with ExitStack() as undo:
        undo.callback(_forget_specs)
        _forget_specs()
        if "FLASHINFER_LOGGING_LEVEL" not in os.environ:  # or hundreds of lines hide our warnings
            logger = installed.part("jit.core").logger
            for handler in logger.handlers:
                undo.callback(handler.setLevel, handler.level)
                handler.setLevel(logging.WARNING)
        installed.set_until(undo, vars(aot), "gen_all_modules", collect)
        for module in filter(None, (aot, sys.modules.get("flashinfer.jit.comm"))):  # it calls both
            for name, generator in _generators(module):
                if _GENERATOR.fullmatch(name):
                    installed.set_until(undo, vars(module), name, _tolerant(name, generator))
        aot.register_default_modules()
    return specs


def _generators(module: Any) -> Iterator[tuple[str, Any]]:
    return ((name, f) for name, f in list(vars(module).items()) if "gen_" in name and callable(f))


def _tolerant(name: str, generator: Any) -> Callable[..., Any]:
    def generate(*args: Any, **options: Any) -> Any:
        try:
            return generator(*args, **options)
        except Exception as error:  # generators raise errors of any type
            return Failure(name, error)

    return generate


def _forget_specs() -> None:
    """Clear the generators' caches, which hold a spec for whichever target came first."""
    for module in imported_modules("flashinfer"):
        for _, generator in _generators(module):
            if hasattr(generator, "cache_clear"):
                generator.cache_clear()
