"""Caches that a user declares in `kernelpkg.toml`, or a package through an entry point."""

import fnmatch
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kernelpkg import log
from kernelpkg.capture.adapter import FOLDERS, CacheAdapter
from kernelpkg.errors import InputError
from kernelpkg.files import list_folder
from kernelpkg.model import user_toml
from kernelpkg.settings import config_file, read_table

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINTS = "kernelpkg.caches"

_KEYS = ("variable", "folder", "bound_to", "files", "entry", "tuning")
_FACTS = ("gpu", "cpu", "cpu-features", "python", "cuda", "glibc", "glibcxx", "cxxabi", "tvm-ffi")


def with_declared(built_in: Sequence[CacheAdapter]) -> list[CacheAdapter]:
    """Return the built-in adapters, then the user's, then those of installed packages.

    A fault in the settings file is an error. A package's is a warning, since the user cannot
    correct it, and its tool then runs as it would alone.
    """
    adapters = list(built_in)
    if path := config_file():
        caches = read_table(path).get("caches", {})
        try:
            for name, table in user_toml.table_of(caches, "caches").items():
                adapters.append(parse_cache(name, table, path.parent, adapters))
        except InputError as error:
            raise InputError(f"{path}: {error.message}", error.hint) from None
    declared = {adapter.name for adapter in adapters[len(built_in) :]}
    for point in _entry_points():
        if point.name not in declared:
            try:
                adapters.append(parse_cache(point.name, point.load(), Path("/"), adapters))
            except Exception as error:
                log.warn(f"the cache {point.name} of {point.value} is not used: {error}")
    return adapters


def parse_cache(
    name: str, value: object, base: Path, known: Sequence[CacheAdapter]
) -> CacheAdapter:
    """Return the adapter for one declaration. A relative folder starts at `base`."""
    where = f"caches.{name}"
    table = user_toml.table_of(value, where)
    user_toml.check_keys(table, _KEYS, f" in [{where}]")
    variable, folder = (user_toml.text_of(table.get(k, ""), f"{where}.{k}") for k in _KEYS[:2])
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,63}", name):
        raise InputError(f"{name!r} cannot name a cache", "use small letters, digits and -")
    if not (re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII) if variable else folder):
        raise InputError(
            f"[{where}] names no variable or folder", 'add variable = "NAME" or folder = "~/PATH"'
        )
    for other in known:
        if name == other.name or variable == other.variable:
            raise InputError(f"[{where}] repeats the cache {other.name}", "remove it, or rename it")
    patterns = user_toml.texts_of(table.get("files", "*"), f"{where}.files")
    entry = user_toml.choice_of(table.get("entry", "file"), f"{where}.entry", ("file", "folder"))
    is_tuning = user_toml.boolean_of(table.get("tuning", False), f"{where}.tuning")
    default = str(base.absolute() / os.path.expanduser(folder)) if folder else os.devnull
    return CacheAdapter(
        name,
        variable or f"kernelpkg cache {name}",  # a name that no tool reads
        lambda: default,
        binds=tuple(map(_check_fact, user_toml.texts_of(table.get("bound_to", []), where))),
        verb="tuned" if is_tuning else "compiled",
        files="|".join(map(fnmatch.translate, patterns)),
        entry=FOLDERS if entry == "folder" else ".*",
        rewrites=is_tuning,
        placement="usual" if variable else "fixed",
    )


def _entry_points() -> Iterable["EntryPoint"]:
    """Return the packages' declarations. Parsing every package's metadata would delay a start."""
    for folder in sys.path:
        for name in (name for name in list_folder(folder or ".") if name.endswith("-info")):
            with suppress(OSError):
                if ENTRY_POINTS.encode() in Path(folder, name, "entry_points.txt").read_bytes():
                    from importlib.metadata import entry_points

                    return entry_points(group=ENTRY_POINTS)
    return ()


def _check_fact(name: str) -> str:
    if not re.fullmatch(r"(package|sources):[\w.-]+", name) and name not in _FACTS:
        raise InputError(
            f"a cache cannot be bound to {name!r}",
            user_toml.nearest(name, (*_FACTS, "package:NAME", "sources:NAME")),
        )
    return name
