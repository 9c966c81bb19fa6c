"""Serve torch's `cpp_extension.load` and `load_inline`, under `record` and `run`.

torch still writes its sources and its build.ninja. Where it would run ninja, the hook puts a copy
of the bundle's library in the build folder. torch then loads that, and the engines open their NCCL
allocator by the same path.
"""

import os
import shutil
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters.defaults import NO_TOOLKIT, in_home
from kernelpkg.capture.adapter import CacheAdapter

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

# True while torch only describes a build, for which it needs no ninja, compiler or toolkit.
_describing = ContextVar("describing", default=False)


def serve_builds(observer: "Observer", extension: Any) -> None:
    def join_cuda_home(original: Any, *parts: str) -> Any:
        is_missing = _describing.get() and extension.CUDA_HOME is None
        return os.path.join(NO_TOOLKIT, *parts) if is_missing else original(*parts)

    observer.wrap(extension, "_write_ninja_file_and_build_library", _build_library)
    observer.wrap(extension, "_join_cuda_home", join_cuda_home)
    observer.wrap(extension, "verify_ninja_availability", _unless_describing)
    observer.wrap(extension, "get_compiler_abi_compatibility_and_version", _unless_describing)
    observer.wrap(extension, "_run_ninja_build", _unless_describing)


def _unless_describing(original: Any, /, *args: Any, **options: Any) -> Any:
    return None if _describing.get() else original(*args, **options)


def _build_library(original: Any, /, *, build_directory: str, **options: Any) -> None:
    if not (options.get("is_standalone") or options.get("with_sycl")):
        token = _describing.set(True)
        try:  # torch appends to the lists that it is given
            copies = {k: list(v) if isinstance(v, list) else v for k, v in options.items()}
            original(build_directory=build_directory, **copies | {"verbose": False})
        finally:
            _describing.reset(token)
        with suppress(ImportError):  # this Python may lack kernelpkg's dependencies
            if _place_library(Path(build_directory).resolve()):
                return
    original(build_directory=build_directory, **options)


def _place_library(folder: Path) -> bool:
    """Put the bundle's library where ninja would. Return False if torch is to build it."""
    from kernelpkg.files import unique_name, writing_to  # most programs build nothing
    from kernelpkg.jit.ninja_build import NinjaBuild, obtain, or_left_to_tool
    from kernelpkg.runtime.library import library_path

    ninja = (folder / "build.ninja").read_text()
    build = NinjaBuild("torch", folder, ninja, "TORCH_CUDA_ARCH_LIST")
    with or_left_to_tool(build), writing_to(folder):
        if entry := obtain(build):
            draft = folder / unique_name()
            try:
                shutil.copyfile(library_path(entry), draft)
                os.utime(draft, (1, 1))  # so that ninja never takes it for a build of its own
                draft.replace(build.library)
            finally:
                draft.unlink(missing_ok=True)
            return True
    return False


ADAPTER = CacheAdapter(
    "torch-extensions",
    "TORCH_EXTENSIONS_DIR",
    in_home(".cache/torch_extensions"),
    files="",
    markers=r".*\.o",
    placement="fixed",  # with the variable set, torch drops its folder for each Python and CUDA
    hooks={"torch.utils.cpp_extension": serve_builds},
)
