"""Load a `torch` bundle into this process."""

import os
import re
import threading
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from kernelpkg.cache.entry import Entry
from kernelpkg.errors import LaunchError
from kernelpkg.host import facts
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.elf import read_library
from kernelpkg.runtime.library import library_path, open_with

# The variable that TORCH_LIBRARY(namespace, m) defines, in a library that is not stripped.
_NAMESPACE = re.compile(rb"TORCH_LIBRARY_static_init_(\w+)\0")

_loaded: dict[str, tuple[Bundle, Any]] = {}  # by the module's name
_lock = threading.RLock()


def load_extension(entry: Entry) -> Any:
    """Register the entry's ops. Return its Python module if it has one, and else `torch.ops`."""
    bundle = entry.bundle
    if bundle.name not in _loaded:
        with _lock:
            if bundle.name not in _loaded:
                _loaded[bundle.name] = bundle, _load(entry)
    first, module = _loaded[bundle.name]
    if first.digest != bundle.digest:
        raise LaunchError(
            f"cannot load {bundle.name}: this process has loaded another build of it, "
            f"for {first.target}, and torch registers an op only once",
            "start a new process; for several kinds of GPU, give each its own process",
        )
    return module


def _load(entry: Entry) -> Any:
    torch = _torch_for(entry.bundle)
    path = library_path(entry)
    try:
        image = Path(path).read_bytes()
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}", "ask for it again") from None
    for namespace in set(_NAMESPACE.findall(image)):
        _check_free(entry.bundle, namespace.decode(), torch)
    names = [s[7:] for s in read_library(image).defined if s.startswith("PyInit_")]

    def open_it(path: str) -> Any:
        try:
            torch.ops.load_library(path)
        except OSError as error:
            raise error.__cause__ or error from None  # torch's own message names only the path
        if not names:
            return torch.ops
        loader = ExtensionFileLoader(names[0], path)
        loader.exec_module(module := module_from_spec(ModuleSpec(names[0], loader, origin=path)))
        return module

    return open_with(entry, open_it)


def _torch_for(bundle: Bundle) -> Any:
    """Import torch. Raise unless it is the bundle's: `sys.path` may have changed since `get()`."""
    try:
        import torch
    except (ImportError, OSError) as error:
        raise LaunchError(
            f"{bundle.name} needs torch, which cannot be imported: {error}", "repair that install"
        ) from None
    for name, found in facts.torch_facts(facts.package_folder("torch")).items():
        if (needed := bundle.requires.get(name)) != found:
            raise LaunchError(
                f"cannot load {bundle.name}: it needs {name} {needed}, "
                f"and this process has {found}",
                "import torch before you call kernelpkg.get()",
            )
    return torch


def _check_free(bundle: Bundle, namespace: str, torch: Any) -> None:
    """Raise if a namespace is taken. The library's own attempt would abort the process."""
    try:
        torch._C._dispatch_library("DEF", namespace, "")  # which is released at once
    except RuntimeError:
        raise LaunchError(
            f"cannot load {bundle.name}: another library has defined torch.ops.{namespace}",
            "load only one of them, or add to that namespace with TORCH_LIBRARY_FRAGMENT",
        ) from None


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
