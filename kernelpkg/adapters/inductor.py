"""The cache of Inductor, the compiler behind `torch.compile`.

Its graphs are one module, and the libraries that it builds for the CPU are another: those are
compiled with -march=native, and a fleet's CPUs may differ where its GPUs do not.
"""

import os
import struct
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters import triton
from kernelpkg.adapters.defaults import in_temp
from kernelpkg.capture.adapter import HOST_CODE, JOURNAL_PREFIX, CacheAdapter, packages
from kernelpkg.startup._kernelpkg.calls import calling_frame

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer


def count_graphs(observer: "Observer", codecache: Any) -> None:
    def count_hit(original: Any, /, *args: Any, **options: Any) -> Any:
        observer.note("hit", tool="inductor")
        return original(*args, **options)

    key = {"torch's install path": os.path.dirname(os.path.dirname(codecache.__file__))}
    observer.note("key", tool="inductor-cpu", key=key)
    observer.wrap(codecache, "_precompile_header", _precompile_if_needed)
    observer.wrap(codecache.FxGraphCache, "cache_hit_post_compile", count_hit)


def time_compiles(observer: "Observer", compile_fx: Any) -> None:
    def graph(module: Any, *_: object) -> str:
        return f"a graph of {len(module.graph.nodes)} nodes"

    observer.time(compile_fx, "fx_codegen_and_compile", "inductor", "compiled", graph)
    observer.note("counting", tool="inductor")


def time_tuning(observer: "Observer", heuristics: Any) -> None:
    def kernel(tuner: Any, *_: object) -> str:
        name: str = tuner.inductor_meta["kernel_name"]
        return "an unnamed kernel" if name == "Placeholder.DESCRIPTIVE_NAME" else name

    observer.time(heuristics.CachingAutotuner, "bench", "inductor", "tuned", kernel)


def redirect_tuning(observer: "Observer", autotune_cache: Any) -> None:
    """Make a recorded graph read and write its kernels' tuning results in today's folder.

    Its pickle names the folder that it was recorded in. Inductor would find nothing there, tune
    again, and fail if this user cannot create that folder.
    """

    def in_current_folder(original: Any, backend: Any, path: str, /, *rest: Any) -> Any:
        old, *inside = path.rsplit("/", 2)
        if f"/{JOURNAL_PREFIX}" in old and not os.path.isdir(old):
            path = os.path.join(autotune_cache.cache_dir(), *inside)
        return original(backend, path, *rest)

    backend = getattr(autotune_cache, "LocalCacheBackend", None)  # from torch 2.13
    for method in ("_get", "_put"):
        observer.wrap(
            backend or autotune_cache._LocalAutotuneCacheBackend, method, in_current_folder
        )


def check_library(content: bytes, _path: str) -> bytes:
    """Refuse a library that its linker has not finished: Inductor would load it, and crash."""
    if not content:
        raise ValueError("it is empty")
    if content.startswith(b"\x7fELF"):
        table, size, count = struct.unpack_from("<40xQ10xHH", content.ljust(64, b"\xff"))
        if table + size * count > len(content):
            raise ValueError("it is cut short")
    return content


def _precompile_if_needed(original: Any, /, *args: Any, **options: Any) -> Any:
    """Skip the precompiled header where the library that it is for exists already.

    Inductor builds that header even on a hit. At 150 MB it is too large to record.
    """
    source = calling_frame().f_locals.get("main_path", "")
    if source and os.path.exists(f"{os.path.splitext(source)[0]}.so"):
        return None
    return original(*args, **options)


_GRAPHS = CacheAdapter(
    "inductor",
    "TORCHINDUCTOR_CACHE_DIR",
    in_temp("torchinductor_{user}"),
    binds=(*packages("torch"), *triton.PACKAGES, *HOST_CODE, "gpu"),
    files=r"\w\w/[^/]+\.(py|best_config)|(fxgraph|aotautograd|cache|dynamo)/.+",
    temporary_in=("temporary_cache_dir", "fresh_cache", "fresh_inductor_cache"),
    hooks={
        "torch._inductor.codecache": count_graphs,
        "torch._inductor.compile_fx": time_compiles,
        "torch._inductor.runtime.autotune_cache": redirect_tuning,
        "torch._inductor.runtime.triton_heuristics": time_tuning,
    },
)
ADAPTERS = (
    _GRAPHS,
    CacheAdapter(
        "inductor-cpu",
        _GRAPHS.variable,
        _GRAPHS.default,
        binds=(*packages("torch"), *HOST_CODE, "cpu-features", "glibc", "glibcxx"),
        files=r"\w\w/[^/]+\.(cpp|o|so)",
        markers=r"\w\w/[^/]+\.(o|so)",
        relocated=r".*\.(o|so)",
        relocate=check_library,
        callers=("torch._inductor",),
    ),
)
