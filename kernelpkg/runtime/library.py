"""Load a `library` bundle into this process."""

import ctypes
import os
from collections.abc import Iterator
from typing import Any

from kernelpkg.cache.entry import REPAIR, Entry
from kernelpkg.errors import LaunchError
from kernelpkg.files import list_folder
from kernelpkg.host import toolkits
from kernelpkg.model.bundle import LIBRARY_NAME

_DRIVER = ("libcuda.so", "libnvidia-")

_loaded: dict[str, Any] = {}


def library_path(entry: Entry) -> str:
    return f"{entry.path}/{LIBRARY_NAME}"


def load_library(entry: Entry) -> Any:
    """Return the entry as a `tvm_ffi.Module`. It is loaded once, and never unloaded."""
    path = library_path(entry)
    if path not in _loaded:
        _loaded[path] = _load(entry, path)
    return _loaded[path]


def _load(entry: Entry, path: str) -> Any:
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
    missing = [soname for soname in bundle.libraries if not _preload(soname)]
    try:
        return tvm_ffi.load_module(path)
    except Exception as error:  # the library's initialisers choose the type
        raise _explain(entry, missing, error) from None


def _preload(soname: str) -> bool:
    """Load a dependency, so that the dynamic linker finds it by soname. Return False if missing.

    Wheels come before the system's copy: torch will load theirs, and must not find another.
    """
    if "/" in soname:
        return False
    if _opens(soname, os.RTLD_NOLOAD):
        return True
    if soname.startswith(_DRIVER):
        return _opens(soname)  # a toolkit has only stubs of these
    return (
        any(_opens(f"{wheel}/lib/{soname}") for wheel in toolkits.wheel_folders())
        or _opens(soname)
        or any(_opens(f"{folder}/{soname}") for folder in _toolkit_folders())
    )


def _opens(name: str, mode: int = 0) -> bool:
    try:
        ctypes.CDLL(name, mode)
    except OSError:
        return False
    return True


def _toolkit_folders() -> Iterator[str]:
    on_path = (f"{folder}/.." for folder in os.get_exec_path() if os.path.isfile(f"{folder}/nvcc"))
    named = *toolkits.named_folders(), *toolkits.environment_folders()
    for root in (*named, *on_path, *toolkits.system_folders()):
        yield from (f"{root}/lib64", f"{root}/lib")
        yield from (f"{root}/targets/{cpu}/lib" for cpu in list_folder(f"{root}/targets"))


def _explain(entry: Entry, missing: list[str], error: Exception) -> LaunchError:
    name = entry.bundle.name
    if not os.path.isfile(library_path(entry)):
        return LaunchError(f"cannot load {name}: {entry.path} has been removed", REPAIR)
    if os.statvfs(entry.path).f_flag & os.ST_NOEXEC:
        mount = next(filter(os.path.ismount, entry.path.resolve().parents))
        return LaunchError(
            f"cannot load {name}: the cache is on {mount}, which is mounted noexec",
            "mount it with exec, or set KERNELPKG_CACHE to a folder on another file system",
        )
    if any(soname.startswith(_DRIVER) for soname in missing):
        hint = "install the NVIDIA driver; start a container with --gpus"
    elif missing:
        hint = "install NVIDIA's wheels for it, set CUDA_HOME, or add its folder to LD_LIBRARY_PATH"
    else:
        return LaunchError(
            f"cannot load {name}: {str(error).strip()}",
            "if a symbol is undefined, add its source or its library to the manifest",
        )
    return LaunchError(f"cannot load {name}: {', '.join(missing)} was not found", hint)
