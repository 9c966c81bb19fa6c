"""Load a `library` bundle into this process."""

import ctypes
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from kernelpkg.cache.entry import Entry
from kernelpkg.errors import LaunchError
from kernelpkg.host import libraries
from kernelpkg.model.bundle import LIBRARY_NAME, Bundle
from kernelpkg.model.elf import Library, initial_values
from kernelpkg.runtime.dependencies import DRIVER, Dependencies, is_loaded

_CUDA_LIBRARY = re.compile(r"lib(cu|nv|npp)")
# The C++ library's and tvm-ffi's statics, which are the same in every build.
_NOT_OWN = re.compile(r"_Z(GV)?Z?N?K?(St|9__gnu_cxx|3tvm3ffi)")

_loaded: dict[str, Any] = {}
_unique: list[tuple[Entry, frozenset[str]]] = []  # each loaded library's process-wide variables


def library_path(entry: Entry) -> str:
    return f"{entry.path}/{LIBRARY_NAME}"


def load_library(entry: Entry) -> Any:
    """Return the entry as a `tvm_ffi.Module`. It is loaded once, and never unloaded."""
    path = library_path(entry)
    if path not in _loaded:
        _loaded[path] = _load(entry)
    return _loaded[path]


def _load(entry: Entry) -> Any:
    bundle = entry.bundle
    if bundle.kind != "library":
        instead = "module.kernels" if bundle.kind == "cubin" else "module.path"
        raise LaunchError(
            f"{bundle.name} is a {bundle.kind} module, not a library", f"use {instead}"
        )
    try:
        import tvm_ffi
    except (ImportError, OSError, RuntimeError) as error:
        raise LaunchError(
            f"{bundle.name} needs tvm-ffi, which cannot be imported: {error}",
            "run `pip install apache-tvm-ffi`",
        ) from None
    return open_with(entry, tvm_ffi.load_module)


def open_with(entry: Entry, load: Callable[[str], Any]) -> Any:
    """Load the entry's dependencies and check them, and return what `load` makes of its path."""
    bundle, path = entry.bundle, library_path(entry)
    (needed := Dependencies(entry)).load()
    try:
        library = libraries.read_library_file(path)
    except OSError as error:
        raise _explain(entry, needed, error) from None
    _check_symbols(bundle, library)
    unique = frozenset(name for name in library.unique if not _NOT_OWN.match(name))
    _check_own_data(entry, unique)
    try:
        module = load(path)
    except Exception as error:  # the library's initialisers choose the type
        raise _explain(entry, needed, error) from None
    _unique.append((entry, unique))
    return module


def _check_symbols(bundle: Bundle, library: Library) -> None:
    """Raise if a CUDA library lacks a symbol. The first call to it would kill the process."""
    for soname, taken in library.taken.items():
        if _CUDA_LIBRARY.match(soname) and is_loaded(soname):
            loaded = ctypes.CDLL(soname, os.RTLD_NOLOAD)
            if lacking := [name for name in taken if not hasattr(loaded, name)]:
                raise LaunchError(
                    f"cannot load {bundle.name}: it was built with CUDA {bundle.target.cuda}, and "
                    f"this process's CUDA runtime has no {', '.join(lacking[:3])} in {soname}",
                    f"install CUDA {bundle.target.cuda} or newer, or build it on this host",
                )


def _check_own_data(entry: Entry, unique: frozenset[str]) -> None:
    """Raise if a library that is already loaded would lend this one other static data.

    g++ marks the statics of inline functions and templates as unique, and the dynamic linker then
    keeps the first copy for the whole process.
    """
    for earlier, theirs in _unique:
        if (shared := unique & theirs) and (differing := _differing(earlier, entry, shared)):
            raise LaunchError(
                f"cannot load {entry.bundle.name}: this process has loaded a build of other "
                f"sources ({earlier.bundle.name}), whose static data it would use: "
                + min(differing),
                "start a new process, or compile each build with g++'s -fno-gnu-unique",
            )


def _differing(one: Entry, other: Entry, shared: frozenset[str]) -> Collection[str]:
    """Return those of the `shared` variables that the two libraries must not have in common.

    Two modules may share one on purpose, as FlashInfer's share a logger, if it starts the same.
    """
    if one.bundle.name == other.bundle.name:
        from kernelpkg.model.index import rebinding  # few processes need it

        return shared if rebinding(one.bundle, other.bundle) else ()
    if one.bundle.recipe.get("generated") and other.bundle.recipe.get("generated"):
        return ()  # their generator loads them side by side too
    try:
        old, new = (
            initial_values(Path(library_path(e)).read_bytes(), shared) for e in (one, other)
        )
    except FileNotFoundError:  # gc has removed the first
        return ()
    return [name for name in old.keys() & new.keys() if old[name] != new[name]]


def _explain(entry: Entry, needed: Dependencies, error: Exception) -> LaunchError:
    name, missing = entry.bundle.name, needed.missing
    if not os.path.isfile(library_path(entry)):
        return LaunchError(f"cannot load {name}: {entry.path} has been removed", entry.repair)
    if os.statvfs(entry.path).f_flag & os.ST_NOEXEC:
        mount = next(filter(os.path.ismount, entry.path.resolve().parents))
        what, move = "the cache", "set KERNELPKG_CACHE to a folder"
        if entry.is_vendored:
            what, move = "its package", "install the package"
        return LaunchError(
            f"cannot load {name}: {what} is on {mount}, which is mounted noexec",
            f"mount it with exec, or {move} on another file system",
        )
    if any(soname.startswith(DRIVER) for soname in missing):
        hint = "install the NVIDIA driver; start a container with --gpus"
    elif missing and needed.folders:
        hint = (
            f"it is not in {', '.join(needed.folders[:3])}; install the package that has it, "
            "and name its folder in link_flags, as in -L${PACKAGE}/lib"
        )
    elif missing:
        hint = "install NVIDIA's wheels for it, set CUDA_HOME, or add its folder to LD_LIBRARY_PATH"
    else:
        return LaunchError(
            f"cannot load {name}: {str(error).strip()}",
            "if a symbol is undefined, add its source or its library to the manifest",
        )
    named = (f"{soname} (which {by} needs)" if by else soname for soname, by in missing.items())
    return LaunchError(f"cannot load {name}: {', '.join(named)} was not found", hint)
