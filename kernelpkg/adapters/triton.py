"""Triton's cache: a folder for each kernel, launcher and tuning result."""

import json
import os
import posixpath
import sys
from typing import TYPE_CHECKING, Any

from kernelpkg.capture.adapter import (
    ENGINES_WITH_DEFAULTS,
    FOLDERS,
    HOST_CODE,
    CacheAdapter,
    packages,
)

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

PACKAGES = packages("triton", "pytorch-triton")


def relocate_group(content: bytes, path: str) -> bytes:
    """Point a group at its new siblings. It lists them by absolute path."""
    try:
        group = json.loads(content)
        for name, child in group["child_paths"].items():
            if posixpath.isabs(child):
                sibling = posixpath.basename(child)
                group["child_paths"][name] = posixpath.join(posixpath.dirname(path), sibling)
    except (ValueError, LookupError, TypeError, AttributeError):
        return content
    return json.dumps(group).encode()


def note_key(observer: "Observer", triton: Any) -> None:
    """Note where Triton is installed. From 3.8, that is part of a launcher's key."""
    key = {"Triton's install path": os.path.dirname(os.path.realpath(triton.__file__))}
    observer.note("key", tool="triton", key=key)


def time_compiles(observer: "Observer", compiler: Any) -> None:
    """Count Triton's hits and time its misses. Only a miss writes to its cache."""

    def put(original: Any, /, *args: Any, **options: Any) -> Any:
        observer.miss()
        return original(*args, **options)

    observer.wrap(sys.modules["triton.runtime.cache"].FileCacheManager, "put", put)
    observer.time(compiler, "compile", "triton", "compiled", lambda src, *_: src.name, True)
    observer.note("counting", tool="triton")


def time_tuning(observer: "Observer", autotuner: Any) -> None:
    def kernel(tuner: Any, *_: object) -> object:
        return tuner.base_fn.__name__

    observer.time(autotuner.Autotuner, "_bench", "triton-autotune", "tuned", kernel)


def _default() -> str:
    return f"{os.environ.get('TRITON_HOME', '~')}/.triton/cache"


ADAPTERS = (
    CacheAdapter(
        "triton",
        "TRITON_CACHE_DIR",
        _default,
        binds=(*PACKAGES, *HOST_CODE),
        files=r".*(?<!\.autotune\.json)",
        entry=FOLDERS,
        relocated=r"(.*/)?__grp__[^/]*",
        relocate=relocate_group,
        chosen_by=("torch._inductor.runtime.triton_heuristics", *ENGINES_WITH_DEFAULTS),
        hooks={"triton": note_key, "triton.compiler.compiler": time_compiles},
        callers=("triton",),
    ),
    CacheAdapter(
        "triton-autotune",
        "TRITON_CACHE_DIR",
        _default,
        binds=PACKAGES,  # Triton files each result under the hash of its kernel's source
        verb="tuned",
        files=r".*\.autotune\.json",
        sets={"TRITON_CACHE_AUTOTUNING": "1"},  # or else it keeps nothing, and tunes at every start
        hooks={"triton.runtime.autotuner": time_tuning},
    ),
)
