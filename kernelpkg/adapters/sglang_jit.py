"""Serve SGLang's `load_jit` from 0.5.18, under `record` and `run`. 0.5.17 builds with tvm-ffi.

SGLang computes a key from a build's spec and build.ninja, looks that key up in its cache, and loads
what it finds. The hook remembers the first step's arguments, and answers the second.
"""

import sys
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelpkg.adapters.defaults import in_home
from kernelpkg.capture.adapter import CacheAdapter

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_NO_JIT = "SGLANG_CRASH_ON_JIT_COMPILE"
# These ask for the output of SGLang's own compile, or for its own loader.
_DEBUGGING = ("SGLANG_JIT_LOG_RESOURCE_USAGE", "SGLANG_JIT_DEBUG_TRACE")

_asked: ContextVar[tuple[Any, str] | None] = ContextVar("asked", default=None)


class _Served(NamedTuple):
    """A loaded module, in place of a path. SGLang deletes the folder of a path that fails."""

    module: Any


def serve_loads(observer: "Observer", loader: Any) -> None:
    def is_on(variable: str) -> bool:
        setting = getattr(sys.modules["sglang.srt.environ"].envs, variable, None)
        return setting is not None and bool(setting.get())

    def find_prebuilt(original: Any, *, scope: Path, module_name: str) -> Any:
        asked, own = _asked.get(), original(scope=scope, module_name=module_name)
        _asked.set(None)  # after a miss, SGLang looks again under its lock
        if asked and asked[0].module_name == module_name and not any(map(is_on, _DEBUGGING)):
            with suppress(ImportError):  # this Python may lack kernelpkg's dependencies
                module = _serve(*asked, scope, own is not None, is_on(_NO_JIT))
                return own if module is None else _Served(module)
        return own

    observer.wrap(loader.cache, "compute_build_key", _remember)
    observer.wrap(loader.cache, "find_prebuilt", find_prebuilt)
    observer.wrap(loader, "_load", _load)


def _remember(original: Any, spec: Any, *, build_file: str) -> Any:
    _asked.set((spec, build_file))
    return original(spec, build_file=build_file)


def _load(original: Any, library: Any, /, *args: Any, **options: Any) -> Any:
    return library.module if isinstance(library, _Served) else original(library, *args, **options)


def _serve(spec: Any, ninja: str, scope: Path, has_own: bool, may_not_compile: bool) -> Any | None:
    from kernelpkg.files import write_atomically, writing_to  # most programs build nothing
    from kernelpkg.jit.ninja_build import NinjaBuild, load, or_left_to_tool

    folder = scope.resolve() / ".inline"
    no_jit = _NO_JIT if may_not_compile else ""
    build = NinjaBuild("sglang", folder, ninja, "CUDA_VISIBLE_DEVICES", lambda: has_own, no_jit)
    with or_left_to_tool(build), writing_to(folder):
        for unit in spec.translation_units():
            if unit.source is not None:
                write_atomically(folder / unit.filename, unit.source.encode())
        return load(build)
    return None


ADAPTER = CacheAdapter(
    "sglang-jit",
    "SGLANG_JIT_CACHE_DIR",
    in_home(".cache/sglang/jit"),
    files="",
    markers=r".*\.so",
    chosen_by=(),
    hooks={"sglang.kernels.jit.utils.compile.loader": serve_loads},
)
