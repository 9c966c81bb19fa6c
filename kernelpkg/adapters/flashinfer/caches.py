"""What FlashInfer keeps beside its nvcc modules: downloads, other compilers' kernels, tuning."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters import cute
from kernelpkg.adapters.defaults import sglang_root
from kernelpkg.adapters.flashinfer import embedded
from kernelpkg.capture.adapter import FOLDERS, CacheAdapter, packages
from kernelpkg.capture.ahead import register_forecast
from kernelpkg.host.facts import package_folder, package_version
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

TUNED = (*packages("flashinfer-python"), "sources:flashinfer", "cuda")

_CUBINS = "flashinfer-cubin"


def watch_downloads(observer: "Observer", loader: Any) -> None:
    """Note each download, and each file that is loaded, which a recording must hold too."""
    package = package_folder("flashinfer_cubin")

    def note_use(original: Any, path: object, /, *args: Any, **options: Any) -> Any:
        content = original(path, *args, **options)
        if content and not (package and os.path.realpath(str(path)).startswith(f"{package}/")):
            observer.note("used", tool=_CUBINS, path=os.path.abspath(str(path)))
        return content

    observer.folders.follow("FLASHINFER_CUBIN_DIR", str(loader.FLASHINFER_CUBIN_DIR))
    observer.wrap(loader, "load_cubin", note_use)
    observer.time(loader, "download_file", _CUBINS, "fetched", lambda _, to: Path(to).name)


def note_cute_key(observer: "Observer", _core: Any) -> None:
    """Note where FlashInfer is installed. A CuTe kernel's key covers the paths of its sources."""
    key = {"FlashInfer's install path": package_folder("flashinfer")}
    observer.note("key", tool="flashinfer-cute-dsl", key=key)


def time_tuning(observer: "Observer", autotuner: Any) -> None:
    time_runners(observer, autotuner, "flashinfer-autotune")


def time_runners(observer: "Observer", autotuner: Any, tool: str) -> None:
    """Time each measurement of FlashInfer's autotuner, or of TensorRT-LLM's, which is alike."""

    def runner(_tuner: object, runner: object, *_: object) -> str:
        return type(runner).__name__

    observer.time(autotuner.AutoTuner, "_profile_single_kernel", tool, "tuned", runner)


def own_tuning() -> Path:
    """Return the folder that FlashInfer's autotuner would use without `run`."""
    folder = os.environ.get("FLASHINFER_AUTOTUNE_CACHE_DIR") or f"{_cache()}/autotune"
    return Path(os.path.expanduser(folder)).absolute()


def version_pattern() -> str:
    """Return a glob pattern for the folders that are named after the installed FlashInfer."""
    return package_version("flashinfer-python") or "*"


def _cache() -> str:
    return f"{os.environ.get('FLASHINFER_WORKSPACE_BASE', '~')}/.cache/flashinfer"


def _cubins() -> str:
    return f"{package_folder('flashinfer_cubin') or _cache()}/cubins"


def _engines_caches() -> list[Path]:
    """Return where the installed engines move FlashInfer's workspace, if no variable places it."""
    root = os.environ.get("TRTLLM_CACHE_DIR")
    bases = {
        "sglang": os.environ.get("SGLANG_CACHE_DIR") or sglang_root(),
        "tensorrt_llm": root and f"{root}/flashinfer",
    }
    return [
        Path(os.path.expanduser(base), ".cache/flashinfer").absolute()
        for engine, base in bases.items()
        if base and package_folder(engine) and "FLASHINFER_WORKSPACE_BASE" not in os.environ
    ]


def _own_calibration() -> list[Path]:
    caches = (*_engines_caches(), Path(os.path.expanduser(_cache())).absolute())
    return [folder for cache in caches for folder in cache.glob(f"{version_pattern()}/*/autotune")]


def _forecast(sources: Sources, host: Host, settings: Settings) -> Sources | None:
    from kernelpkg.adapters.flashinfer.forecast import forecast  # a warm start builds nothing

    return forecast(sources, host, settings)


register_forecast("flashinfer", _forecast)

ADAPTERS = (
    CacheAdapter(
        _CUBINS,
        "FLASHINFER_CUBIN_DIR",
        _cubins,
        verb="fetched",  # FlashInfer checks each file's hash itself
        recognised_by=r"(.*/)?[0-9a-f]{40}/.+(\.cubin|/checksums\.txt)",
        strip=r"(\w+/)?cubins/",  # the whole wheel may be packed
        placement="shared",
        sets_offline={"FLASHINFER_NO_DOWNLOAD": "1"},
        chosen_by=("flashinfer",),
        hooks={"flashinfer.jit.cubin_loader": watch_downloads},
    ),
    CacheAdapter(
        "flashinfer-embedded",
        embedded.VARIABLE,
        lambda: f"{_cache()}/{embedded.FOLDER_NAME}",
        binds=TUNED,
        entry=FOLDERS,
        callers=("flashinfer.jit.cake_vsa", "flashinfer.moe_ep.shims.sm120.cake_mxfp4"),
    ),
    CacheAdapter(
        "flashinfer-cute-dsl",
        "FLASHINFER_WORKSPACE_BASE",
        lambda: "~",
        within=".cache/flashinfer",
        binds=(*packages("flashinfer-python", "torch"), *cute.OBJECT_FILES),
        files=r"[^/]+/[^/]+/cached_ops/[^/]+_cute_dsl/[^/]+",
        entry=FOLDERS,
        placement="fixed",
        hooks={"flashinfer.jit.cute_dsl_core": note_cute_key},
    ),
    CacheAdapter(
        "flashinfer-autotune",
        "FLASHINFER_AUTOTUNE_CACHE_DIR",
        lambda: f"{_cache()}/autotune",
        binds=TUNED,
        verb="tuned",
        rewrites=True,
        placement="private",
        also_in=lambda: [cache / "autotune" for cache in _engines_caches()],
        hooks={"flashinfer.autotuner": time_tuning},
    ),
    CacheAdapter(
        "flashinfer-calibration",
        "FLASHINFER_AUTOTUNE_DIR",
        lambda: "/dev/null",
        binds=TUNED,
        verb="tuned",
        rewrites=True,
        placement="private",
        also_in=_own_calibration,
    ),
)
