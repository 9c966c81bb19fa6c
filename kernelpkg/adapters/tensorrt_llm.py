"""TensorRT-LLM's tuning file, and its older DeepGEMM, which FlashInfer carries too.

With TRTLLM_CACHE_DIR it sets other tools' variables, which are followed as any program's are.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg import log
from kernelpkg.adapters.defaults import in_home
from kernelpkg.adapters.flashinfer import caches as flashinfer
from kernelpkg.capture.adapter import FOLDERS, JOURNAL_PREFIX, CacheAdapter, packages
from kernelpkg.files import write_atomically
from kernelpkg.runtime import journal
from kernelpkg.settings import load_settings

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_KERNELS_VARIABLE = "TRTLLM_DG_CACHE_DIR"
_FILE_VARIABLE = "TLLM_AUTOTUNER_CACHE_PATH"
_FOLDER_VARIABLE = "KERNELPKG_TRTLLM_TUNING"  # TensorRT-LLM has a variable only for the file
_FILE = "cache.json"


def use_named_places(observer: "Observer", _package: Any) -> None:
    """Under `run`, keep to the places that the user has named. Under `record`, start empty."""
    folder = Path(os.environ[_FOLDER_VARIABLE])
    named = os.environ.get(_FILE_VARIABLE, "")
    if journal.is_recording(load_settings()):
        os.environ[_FILE_VARIABLE] = str(folder / _FILE)
        return
    if root := os.path.expanduser(os.environ.get("TRTLLM_CACHE_DIR", "")):
        # It has just chosen these two, unless they were set already, as `run` sets them.
        if JOURNAL_PREFIX in os.environ.get(_KERNELS_VARIABLE, ""):
            os.environ[_KERNELS_VARIABLE] = f"{root}/trtllm_deep_gemm"
        if JOURNAL_PREFIX in named:
            os.environ[_FILE_VARIABLE] = f"{root}/autotuner/{_FILE}"
            observer.folders.follow(_FOLDER_VARIABLE, f"{root}/autotuner")
    if named and JOURNAL_PREFIX not in named:
        _seed_file(folder, named)


def _seed_file(folder: Path, named: str) -> None:
    """Copy the results in `folder` to the file that the user has named, unless it exists."""
    stem = os.path.splitext(named)[0]  # older releases have a file for each rank, by this stem
    for seeded in folder.glob("cache*.json"):
        own = named if seeded.name == _FILE else stem + seeded.name.removeprefix("cache")
        if not os.path.lexists(own):
            try:
                write_atomically(Path(own), seeded.read_bytes())
            except OSError as error:
                log.warn_once(f"trtllm-autotune is not seeded: {own}: {error.strerror}")


def time_tuning(observer: "Observer", autotuner: Any) -> None:
    flashinfer.time_runners(observer, autotuner, "trtllm-autotune")


ADAPTERS = (
    CacheAdapter(
        "trtllm-deepgemm",
        _KERNELS_VARIABLE,
        in_home(".tensorrt_llm"),
        binds=(*flashinfer.TUNED, *packages("tensorrt-llm")),
        entry=FOLDERS,
        placement="private",  # its key is the shape alone, so a seeded kernel must not stay behind
        sets={"TRTLLM_DG_JIT_DUMP_CUBIN": "1"},  # or else what NVRTC compiles stays in memory
    ),
    CacheAdapter(
        "trtllm-autotune",
        _FOLDER_VARIABLE,
        lambda: os.devnull,
        # It loads the file whatever release or GPU wrote it, and a tactic is only a number.
        binds=(*packages("tensorrt-llm", "torch", "nvidia-cutlass-dsl"), *flashinfer.TUNED),
        verb="tuned",
        files=r"cache(\.rank\d+)?\.json",
        rewrites=True,
        placement="private",
        sets={_FILE_VARIABLE: f"{{folder}}/{_FILE}"},  # or else it tunes at every start
        hooks={"tensorrt_llm": use_named_places, "tensorrt_llm._torch.autotuner": time_tuning},
    ),
)
