"""Serve the libraries of `tvm_ffi.cpp.load` and `load_inline`, under `record` and `run`.

tvm-ffi still writes its sources and its build.ninja. The hook takes over where it would run ninja,
so it need not follow tvm-ffi's arguments from release to release.
"""

from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters.defaults import NO_TOOLKIT, in_home
from kernelpkg.capture.adapter import CacheAdapter

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

# `build` and `build_inline` promise a file at a path, so they are left to tvm-ffi.
_loading = ContextVar("loading", default=False)


class _Served(BaseException):
    """Carries a loaded module from where ninja would run, out of tvm-ffi's functions."""


def serve_loads(observer: "Observer", extension: Any) -> None:
    observer.wrap(extension, "build_ninja", _build_ninja)
    observer.wrap(extension, "_find_cuda_home", _find_cuda_home)
    for name in ("load", "load_inline"):
        observer.wrap(extension, name, _load)


def _load(original: Any, /, *args: Any, **options: Any) -> Any:
    token = _loading.set(options.get("keep_module_alive", True))  # a bundle is never unloaded
    try:
        return original(*args, **options)
    except _Served as served:
        return served.args[0]
    finally:
        _loading.reset(token)


def _build_ninja(original: Any, build_dir: str) -> None:
    if _loading.get():
        with suppress(ImportError):  # this Python may lack kernelpkg's dependencies
            from kernelpkg.jit.ninja_build import NinjaBuild, load  # most programs build nothing

            folder = Path(build_dir).resolve()
            ninja = (folder / "build.ninja").read_text()
            module = load(NinjaBuild("tvm-ffi", folder, ninja, "TVM_FFI_CUDA_ARCH_LIST"))
            if module is not None:
                raise _Served(module)
    original(build_dir)


def _find_cuda_home(original: Any) -> Any:
    """Let tvm-ffi write its build.ninja in a pod that has no toolkit."""
    try:
        return original()
    except RuntimeError:
        if _loading.get():
            return NO_TOOLKIT
        raise


# `record` gives it an empty folder, since SGLang 0.5.17 loads what is there without tvm-ffi.
ADAPTER = CacheAdapter(
    "tvm-ffi",
    "TVM_FFI_CACHE_DIR",
    in_home(".cache/tvm-ffi"),
    files="",
    markers=r".*\.(so|o|cubin)",
    hooks={"tvm_ffi.cpp.extension": serve_loads},
)
