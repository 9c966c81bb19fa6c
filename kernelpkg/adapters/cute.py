"""The CuTe DSL, and the object files that QuACK, FlashAttention 4 and SGLang export from it.

`cute.compile` never uses the DSL's own cache. Those three keep its results in folders of their
own, under keys that leave out much of what an object file depends on.
"""

import inspect
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters.defaults import in_temp, sglang_root
from kernelpkg.capture.adapter import HOST_CODE, CacheAdapter, packages
from kernelpkg.startup._kernelpkg.calls import frames, wrap

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_DSL = packages(
    "nvidia-cutlass-dsl", *(f"nvidia-cutlass-dsl-libs-{part}" for part in ("base", "cu12", "cu13"))
)
_OPTIONS = ("ARCH", "COMPILER_OPT", "ENABLE_ASSERTIONS")

# The DSL compiles host code for the CPU that it runs on, with AVX-512 if that has it. Some kernels
# have the number of SMs compiled in.
OBJECT_FILES = (
    *_DSL,
    *packages("apache-tvm-ffi"),
    *HOST_CODE,
    *("cpu-features", "gpu", "cuda"),
    *(f"variable:CUTE_DSL_{option}" for option in _OPTIONS),
)

_QUACK = (*packages("quack-kernels"), "sources:quack")  # the others' kernels call its helpers
_OBJECT = r".*\.(o|so|cubin)"
_SGLANG_VARIABLE = "SGLANG_CUTE_AOT_CACHE_DIR"
_DEVICE_QUERY = "cutlass.utils.hardware_info"  # compiles an empty kernel to ask about the GPU


def time_compiles(observer: "Observer", cute: Any) -> None:
    """Note each call of `cute.compile`, and the file that its result is later exported to."""
    events: dict[int, dict[str, object]] = {}  # by the id of a compiled function
    watched: set[type] = set()
    is_function = inspect.isfunction(cute.compile)  # in later releases it is a callable object

    def compiling(original: Any, /, *args: Any, **options: Any) -> Any:
        if (caller := _caller()).startswith(_DEVICE_QUERY):
            return original(*args, **options)
        kernel = next(iter(args[0 if is_function else 1 :]), options.get("func"))
        event: dict[str, object] = {
            "id": os.urandom(8).hex(),
            "compiler": "cute.compile",
            "what": getattr(kernel, "__name__", type(kernel).__name__),
            "caller": caller,
            "output": "",
        }
        observer.note("compile", **event, seconds=0)  # in case the call never returns
        began = time.monotonic()
        compiled = original(*args, **options)
        events[id(compiled)] = event | {"seconds": time.monotonic() - began}
        observer.note("compile", **events[id(compiled)])
        if hasattr(kind := type(compiled), "export_to_c") and kind not in watched:
            watched.add(kind)
            wrap(kind, "export_to_c", exporting)
        return compiled

    def exporting(original: Any, compiled: object, /, *args: Any, **options: Any) -> Any:
        result = original(compiled, *args, **options)
        with suppress(KeyError, TypeError):
            path = args[0] if args else options.get("object_file_path") or options["file_path"]
            observer.note("compile", **events[id(compiled)] | {"output": os.path.realpath(path)})
        return result

    if is_function:
        observer.wrap(cute, "compile", compiling)
    else:
        observer.wrap(type(cute.compile), "__call__", compiling)


def time_quacks_tuning(observer: "Observer", autotuner: Any) -> None:
    def function(tuner: Any, *_: object) -> object:
        return tuner.fn.__name__

    observer.time(autotuner.Autotuner, "_bench", "quack-autotune", "tuned", function)


def follow_sglang(observer: "Observer", _cache: Any) -> None:
    """Have SGLang's folder seeded. It moves with SGLANG_CACHE_DIR, which the program may set."""
    if _SGLANG_VARIABLE not in os.environ:
        observer.folders.follow(_SGLANG_VARIABLE, _sglang_default())


def whole_object(content: bytes, _path: str) -> bytes:
    """Return an object file's content, or raise ValueError if it is cut short.

    FlashAttention in vLLM 0.25 writes one in place, and fails on a part of one at the next start.
    """
    needed = 1
    if b"\x7fELF".startswith(content[:4]):
        start, size, count = struct.unpack_from("<Q10xHH", content.ljust(64, b"\0"), 40)
        needed = max(64, start + size * count)  # the table of sections comes last
    if len(content) < needed:
        raise ValueError("it is cut short")
    return content


def _caller() -> str:
    """Return the function that called `cute.compile`, with its module or script."""
    for frame in frames():
        module = frame.f_globals.get("__name__", "")
        if module == "__main__":
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if module.partition(".")[0] not in ("kernelpkg", "_kernelpkg"):
            return f"{module}.{frame.f_code.co_name}"
    return ""


def _sglang_default() -> str:
    if os.environ.get(_SGLANG_VARIABLE) == "":  # SGLang is to keep nothing
        return os.devnull
    return f"{os.environ.get('SGLANG_CACHE_DIR') or sglang_root()}/cute_aot"


def _quacks_tuning() -> list[Path]:
    """Return where QuACK keeps its tuning results when QUACK_CACHE_DIR is unset."""
    return [Path(os.path.expanduser(os.environ.get("QUACK_HOME", "~")), ".quack/cache").absolute()]


def _objects(*args: Any, **fields: Any) -> CacheAdapter:
    return CacheAdapter(*args, **fields)._replace(
        files=_OBJECT, relocated=_OBJECT, relocate=whole_object
    )


_quack_default = in_temp("{user}/quack_cache")

ADAPTERS = (
    CacheAdapter(
        "cute-dsl",  # for functions that are called with no `cute.compile`
        "CUTE_DSL_CACHE_DIR",
        in_temp("{user}/cutlass_python_cache"),
        binds=(*_DSL, *packages("apache-tvm-ffi"), *HOST_CODE),
        hooks={"cutlass.cute": time_compiles},
    ),
    _objects(
        "quack",
        "QUACK_CACHE_DIR",
        _quack_default,
        binds=(*_QUACK, *OBJECT_FILES, "variable:QUACK_ARCH"),
        placement="private",  # its key does not even have the arch
        also_in=_quacks_tuning,
    ),
    CacheAdapter(
        "quack-autotune",
        "QUACK_CACHE_DIR",
        _quack_default,
        binds=(*_QUACK, *_DSL),
        verb="tuned",
        files=r".*\.autotune\.json",
        placement="private",
        hooks={"quack.autotuner": time_quacks_tuning},
    ),
    _objects(
        "flash-attention-cute",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        in_temp("{user}/flash_attention_cute_dsl_cache"),
        binds=(*packages("flash-attn-4", "vllm", "sglang"), *_QUACK, *OBJECT_FILES),
        placement="private",  # alone it keeps nothing, so nothing stale may stay in its folder
        sets={"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"},
    ),
    _objects(
        "sglang-cute",
        _SGLANG_VARIABLE,
        _sglang_default,
        binds=(*packages("sglang"), *_QUACK, *OBJECT_FILES),
        chosen_by=("sglang",),
        hooks={"sglang.kernels.jit.cute_aot_cache": follow_sglang},
    ),
)
