"""Make vLLM run the recorded kernels in an image with no compiler, or report that it does not.

Where vLLM finds no nvcc it turns FlashInfer and DeepGEMM off, and runs other kernels.
"""

import shutil
import sys
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters.flashinfer.names import PREFIX
from kernelpkg.capture.adapter import Hook
from kernelpkg.settings import load_settings
from kernelpkg.startup._kernelpkg.imports import before_import

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_HAS_CUBINS = "VLLM_HAS_FLASHINFER_CUBIN"
_DEEPGEMM_NVCC = (12, 9)


def keep_flashinfer_on(observer: "Observer", _utils: Any) -> None:
    """Spare FlashInfer the search for a compiler, if every recorded module of it is ready.

    vLLM decides as it imports `vllm.utils.flashinfer`, and does not search if it is told that
    FlashInfer is prebuilt. It is told so for that import alone, and not through the variable,
    which is part of its compile cache's key.
    """

    def before() -> None:
        recorded = _flashinfer_modules(observer)
        if recorded and all(recorded.values()) and "vllm.envs" in sys.modules:
            setattr(sys.modules["vllm.envs"], _HAS_CUBINS, True)

    is_slim = not (shutil.which("nvcc") and shutil.which("ninja"))
    if is_slim and observer.modules(wait=False) and load_settings().flashinfer:
        before_import("vllm.utils.flashinfer", before)


def check_flashinfer(observer: "Observer", flashinfer: Any) -> None:
    """Undo what `keep_flashinfer_on` did, and note if FlashInfer is off all the same."""
    try:
        is_on = flashinfer.has_flashinfer()  # vLLM keeps this answer
    finally:
        was_told = vars(sys.modules["vllm.envs"]).pop(_HAS_CUBINS, False)
    if was_told:
        flashinfer.has_flashinfer_cubin.cache_clear()
    if not is_on and _flashinfer_modules(observer):
        needs = "nvcc and ninja, unless kernelpkg serves every recorded module of it"
        _note_off(observer, "FlashInfer", needs)


def check_deepgemm(observer: "Observer", deep_gemm: Any) -> None:
    """Note that DeepGEMM is off. It cannot be kept on: it runs nvcc for its key, even on a hit."""
    if hasattr(deep_gemm, "_deep_gemm_nvcc_path"):  # 0.25 never turns it off
        nvcc = deep_gemm._deep_gemm_nvcc_path()
        is_off = not nvcc or (deep_gemm._nvcc_version(nvcc) or _DEEPGEMM_NVCC) < _DEEPGEMM_NVCC
        if is_off and any(name.endswith("/deepgemm") for name in observer.modules()):
            _note_off(observer, "DeepGEMM", "nvcc 12.9 or newer")


def _flashinfer_modules(observer: "Observer") -> dict[str, bool]:
    return {name: ready for name, ready in observer.modules().items() if name.startswith(PREFIX)}


def _note_off(observer: "Observer", tool: str, needs: str) -> None:
    reason = f"vLLM turned it off, and runs other kernels than were recorded; it needs {needs}"
    observer.say_once(f"{tool}: {reason}")
    observer.note("turned off", tool=tool, reason=reason)


HOOKS: dict[str, Hook] = {
    "vllm.utils": keep_flashinfer_on,
    "vllm.utils.flashinfer": check_flashinfer,
    "vllm.utils.deep_gemm": check_deepgemm,
}
