"""Make the installed FlashInfer see the same target on a farm as in a pod.

Its generators choose flags by the arch list, which it fixes at import, and by the CUDA version,
which it takes from nvcc where there is one and from torch where there is none.
"""

import functools
import importlib
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.host import facts
from kernelpkg.jit.patching import imported_modules, replace_function
from kernelpkg.model.arch import Arch, Cuda, parse_cuda
from kernelpkg.settings import Settings

ARCH_LIST = "FLASHINFER_CUDA_ARCH_LIST"

_ASSUMED_CUDA = Cuda(13, 0)  # with a CPU-only torch
_FIRST_WITH_FAMILIES = Cuda(12, 9)
_FIRST_WITH_SM107 = Cuda(13, 4)

_cuda: ContextVar[Cuda | None] = ContextVar("cuda", default=None)
_retargeting = threading.RLock()


def part(name: str) -> Any:
    """Import one of FlashInfer's modules, such as `jit.core`."""
    return importlib.import_module(f"flashinfer.{name}")


def cuda_version(declared: Cuda | None) -> Cuda:
    """Return the declared CUDA version, or else torch's. Never nvcc's: a pod may have none."""
    of_torch = facts.lookup("cuda")
    return declared or (parse_cuda(of_torch) if of_torch else _ASSUMED_CUDA)


def compiled_arch(gpu: Arch, cuda: Cuda) -> Arch:
    """Return the arch that FlashInfer compiles for on this GPU. An explicit suffix is kept."""
    if gpu.suffix or gpu.major < 9:
        return gpu
    family = gpu.capability == (12, 0) and cuda >= _FIRST_WITH_FAMILIES
    return gpu._replace(suffix="f" if family else "a")


def arch_list(gpus: Iterable[Arch], cuda: Cuda) -> str:
    archs = (compiled_arch(gpu, cuda) for gpu in gpus)
    return " ".join(f"{arch.major}.{arch.minor}{arch.suffix}" for arch in archs)


def prepare_import(settings: Settings) -> None:
    """Pass on a declared arch, and give FlashInfer a workspace that it can write."""
    if settings.arch:
        os.environ.setdefault(ARCH_LIST, arch_list(settings.arch, cuda_version(settings.cuda)))
    if os.path.expanduser("~") == "~":  # FlashInfer asks for a home even where it needs none
        os.environ["HOME"] = str(Cache(settings).folder("flashinfer"))
    base = os.environ.get("FLASHINFER_WORKSPACE_BASE", os.path.expanduser("~"))
    workspace = Path(base, ".cache", "flashinfer").absolute()
    existing = next(filter(os.path.exists, (workspace, *workspace.parents)))
    if not (existing.is_dir() and os.access(existing, os.W_OK, effective_ids=True)):
        other = os.environ["FLASHINFER_WORKSPACE_BASE"] = str(Cache(settings).folder("flashinfer"))
        if os.path.isdir(workspace / "cubins"):
            os.environ.setdefault("FLASHINFER_CUBIN_DIR", str(workspace / "cubins"))
        log.warn_once(f"FlashInfer cannot write to {workspace}; it will use {other}")


def pin_cuda(default: Callable[[], Cuda | None]) -> None:
    """Stop FlashInfer from asking nvcc, where `seeing_cuda` or `default` gives a version."""
    from packaging.version import Version  # FlashInfer's dependency

    def answering(answer: Callable[[Cuda], object]) -> Callable[[Any], Any]:
        def wrap(original: Any) -> Any:
            def ask(*args: Any, **options: Any) -> Any:
                cuda = None if args or options else _cuda.get() or default()
                return answer(cuda) if cuda else original(*args, **options)

            return ask

        return wrap

    # FlashInfer asks on every call of some ops, and parsing a version takes microseconds.
    version = functools.cache(lambda cuda: Version(str(cuda)))
    ext = sys.modules["flashinfer.jit.cpp_ext"]
    replace_function(ext, "get_cuda_version", answering(version))
    replace_function(ext, "host_compiler_is_gcc", answering(lambda _: True))
    if context := sys.modules.get("flashinfer.compilation_context"):
        replace_function(
            context, "_nvcc_supports_sm107", answering(lambda cuda: cuda >= _FIRST_WITH_SM107)
        )


@contextmanager
def seeing_cuda(cuda: Cuda) -> Iterator[None]:
    """Make FlashInfer see this CUDA version, in this thread alone."""
    token = _cuda.set(cuda)
    try:
        yield
    finally:
        _cuda.reset(token)


@contextmanager
def seeing_arch(arch: Arch) -> Iterator[None]:
    """Make FlashInfer generate modules as if it had been imported for `arch` alone."""
    archs = part("jit.core").current_compilation_context.TARGET_CUDA_ARCHS
    wanted = {(arch.major, f"{arch.minor}{arch.suffix}")}
    with _retargeting, ExitStack() as undo:
        if archs != wanted:
            undo.callback(_refill, archs, set(archs))
            _refill(archs, wanted)
            folders = vars(part("jit.env"))
            workspace = folders["FLASHINFER_WORKSPACE_DIR"] / "kernelpkg" / str(arch)
            set_until(undo, folders, "FLASHINFER_GEN_SRC_DIR", workspace / "generated")
            set_until(undo, folders, "FLASHINFER_JIT_DIR", workspace / "cached_ops")
            set_until(undo, os.environ, ARCH_LIST, f"{arch.major}.{arch.minor}{arch.suffix}")
        yield


@contextmanager
def seeing_cpu(cpu: str | None) -> Iterator[None]:
    """Make FlashInfer's generators, some of which choose flags by the CPU, see this one."""
    with _retargeting, ExitStack() as undo:
        if cpu not in (None, platform.machine()):
            other = SimpleNamespace(**vars(platform) | {"machine": lambda: cpu})
            for module in imported_modules("flashinfer"):
                if ".jit" in module.__name__ and vars(module).get("platform") is platform:
                    set_until(undo, vars(module), "platform", other)
        yield


def _refill(items: set[Any], new: set[Any]) -> None:
    """Replace a set's items in place, because FlashInfer's modules share that set."""
    items.update(new)
    items.intersection_update(new)


def set_until(undo: ExitStack, table: MutableMapping[str, Any], key: str, value: object) -> None:
    """Set an item, which is put back as it was when `undo` closes."""
    if key in table:
        undo.callback(table.__setitem__, key, table[key])
    else:
        undo.callback(table.pop, key)
    table[key] = value
