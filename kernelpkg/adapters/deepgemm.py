"""DeepGEMM's cache: a folder for each kernel. vLLM and TensorRT-LLM each carry a copy of it."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.capture.adapter import ENGINES_WITH_DEFAULTS, FOLDERS, CacheAdapter, packages
from kernelpkg.host.facts import package_folder
from kernelpkg.runtime import journal
from kernelpkg.settings import load_settings

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_VARIABLE = "DG_JIT_CACHE_DIR"
_DISTRIBUTIONS = ("deep-gemm", "sgl-deep-gemm", "sgl-kernel", "sglang-kernel")
_OLD_DEFAULT = "~/.deep_gemm"


def note_key(observer: "Observer", deep_gemm: Any) -> None:
    """Note the parts of DeepGEMM's key that no binding covers, so that a miss has a reason."""
    folder = os.path.dirname(os.path.abspath(deep_gemm.__file__))
    key = {"DeepGEMM's nvcc": _nvcc_release()}
    if not _has_deep_jit(folder):  # the flags in its key name the folder of its headers
        key["DeepGEMM's install path"] = folder
    observer.note("key", tool="deepgemm", key=key)


def restore_list(observer: "Observer", deep_gemm: Any) -> None:
    """Give DeepGEMM all the folders in DJ_JIT_CACHE_DIR, where `run` has named only the first."""
    note_key(observer, deep_gemm)
    if _new_default().startswith(f"{os.environ.get(_VARIABLE)}:"):
        os.environ[_VARIABLE] = _new_default()


def follow_defaults(observer: "Observer", _deep_gemm: Any) -> None:
    """Have both default folders seeded. TensorRT-LLM's copy may use either, by its release."""
    observer.note("key", tool="deepgemm", key={"DeepGEMM's nvcc": _nvcc_release()})
    if _VARIABLE not in os.environ:
        for folder in (_OLD_DEFAULT, _new_default()):
            observer.folders.follow(_VARIABLE, folder)


def start_sglang_empty(_observer: "Observer", _environ: Any) -> None:
    """Give SGLang the empty folder of `record`. It overwrites DeepGEMM's variable with its own."""
    if journal.is_recording(load_settings()) and _VARIABLE in os.environ:
        os.environ["SGLANG_DG_CACHE_DIR"] = os.environ[_VARIABLE]


def _nvcc_release() -> str:
    """Return the version of the nvcc that DeepGEMM would run."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = (
        os.environ.get("DG_JIT_NVCC_COMPILER")
        or os.environ.get("DJ_JIT_NVCC_COMPILER")
        or (f"{home}/bin/nvcc" if home else shutil.which("nvcc"))
        or "/usr/local/cuda/bin/nvcc"
    )
    try:
        printed = subprocess.run([nvcc, "--version"], capture_output=True, timeout=10, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return "missing"
    match = re.search(rb", V([\d.]+)", printed.stdout)
    return match[1].decode() if match else "unknown"


def _has_deep_jit(folder: str | None) -> bool:
    """Return True if this DeepGEMM keeps its cache with the library deep_jit.

    Not every build ships that library's headers, but each has the name of its marker file.
    """
    if folder is None:
        return False
    libraries = filter(Path.is_file, Path(folder).glob("_C*.so"))
    return os.path.isdir(f"{folder}/include/deep_jit") or any(
        b".committed" in library.read_bytes() for library in libraries
    )


def _new_default() -> str:
    return os.environ.get("DJ_JIT_CACHE_DIR") or "~/.dj"


def _default() -> str:
    return _new_default() if _has_deep_jit(package_folder("deep_gemm")) else _OLD_DEFAULT


ADAPTER = CacheAdapter(
    "deepgemm",
    _VARIABLE,
    _default,
    separator=":",
    binds=(*packages(*_DISTRIBUTIONS, "vllm", "tensorrt-llm"), "cuda"),
    dotfile=".committed",  # without it, recent releases compile the entry again
    entry=FOLDERS,
    chosen_by=("vllm", *ENGINES_WITH_DEFAULTS),
    hooks={
        "deep_gemm": restore_list,
        "vllm.third_party.deep_gemm": note_key,
        "tensorrt_llm.deep_gemm": follow_defaults,
        "sglang.srt.environ": start_sglang_empty,
    },
)
