"""vLLM's compile cache, model infos and FlashInfer tuning results.

Its Inductor, Triton and DeepGEMM folders lie inside its cache, and belong to those adapters.
"""

import ast
import dataclasses
import glob
import json
import os
import pprint
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelpkg.adapters import triton, vllm_slim
from kernelpkg.adapters.defaults import xdg_cache
from kernelpkg.adapters.flashinfer import caches as flashinfer
from kernelpkg.capture.adapter import HOST_CODE, CacheAdapter, packages
from kernelpkg.capture.keys import Key, hidden
from kernelpkg.host.facts import package_folder
from kernelpkg.startup._kernelpkg.calls import calling_frame

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

_COMPILED = "/torch_compile_cache/"
_GRAPHS = r"torch_compile_cache/[^/]+/rank_\d+_\d+/[^/]+"
_MODEL = r"torch_compile_cache/torch_aot_compile/[^/]+/rank_\d+_\d+/model"
# In the key of vLLM 0.25, though they name only folders below the home that no compile reads.
_HOME_VARIABLES = ("VLLM_CONFIG_ROOT", "VLLM_XLA_CACHE_PATH")


def relocate_index(content: bytes, path: str) -> bytes:
    """Point `vllm_compile_cache.py` at the graphs beside it.

    It names them by absolute path, and vLLM 0.25 crashes if one is not there.
    """
    root = path.rpartition(_COMPILED)[0]

    def moved(value: object) -> object:
        if isinstance(value, dict):
            return {key: moved(item) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        if isinstance(value, str) and _COMPILED in value:
            return root + _COMPILED + value.rpartition(_COMPILED)[2]
        return value

    try:
        return pprint.pformat(moved(ast.literal_eval(content.decode()))).encode()
    except SyntaxError as error:
        raise ValueError(f"vllm_compile_cache.py is cut short: {error.msg}") from None


def take_home_out_of_key(observer: "Observer", envs: Any) -> None:
    """Make vLLM's key the same in every home, and note what else it is made of.

    The variables themselves stay as they are, since the user's `do_not_track` file is in one of
    those folders. A start that vLLM has already compiled here by itself keeps its own key.
    """
    keeps_home: dict[str, bool] = {}  # by model

    def compile_factors(original: Any) -> Any:
        factors = original()
        # Each caller has the config that the key is for, and does not pass it.
        config = calling_frame().f_locals.get("vllm_config")
        model = str(_part(config, "model_config", "model"))
        if model not in keeps_home:
            keeps_home[model] = _is_compiled_alone(envs.VLLM_CACHE_ROOT, factors, config)
            with suppress(Exception):  # the key only explains a miss
                observer.note("key", tool="vllm", key=_key(factors, config))
        if keeps_home[model]:
            return factors
        return {name: value for name, value in factors.items() if name not in _HOME_VARIABLES}

    observer.wrap(envs, "compile_factors", compile_factors)


def time_compiles(observer: "Observer", decorators: Any) -> None:
    def count_hit(original: Any, /, *args: Any, **options: Any) -> Any:
        if (loaded := original(*args, **options)) is not None:
            observer.note("hit", tool="vllm")
        return loaded

    wrapper = decorators.TorchCompileWithNoGuardsWrapper
    observer.time(wrapper, "aot_compile", "vllm", "compiled", lambda m, *_: type(m).__name__)
    observer.wrap(decorators, "_try_load_aot_compiled_fn", count_hit)
    observer.note("counting", tool="vllm")


def time_model_infos(observer: "Observer", registry: Any) -> None:
    """A model that is not in `modelinfos` is imported in a new Python process."""
    observer.time(registry, "_run_in_subprocess", "vllm", "compiled", lambda _: "a model's info")


def _part(config: Any, section: str, field: str) -> object:
    return getattr(getattr(config, section, None), field, None)


def _is_compiled_alone(root: str, factors: dict[str, object], config: Any) -> bool:
    """Return True if the cache has graphs for this config under the key that includes the home."""
    if not factors.keys() & _HOME_VARIABLES or not hasattr(config, "compute_hash"):
        return False
    wanted = json.loads(json.dumps([factors, config.compute_hash()]))
    for index in glob.glob(f"{glob.escape(root)}{_COMPILED}*/rank_*/*/cache_key_factors.json"):
        with suppress(OSError, ValueError, KeyError):
            found = json.loads(Path(index).read_bytes())
            if [found["env"], found["config_hash"]] == wanted:
                return True
    return False


def _key(factors: dict[str, object], config: Any) -> Key:
    """Return the parts of vLLM's key, by the names that its users know."""
    key = {
        "the model": str(_part(config, "model_config", "model")),
        "the number of ranks": str(_part(config, "parallel_config", "world_size")),
        "max_model_len": str(_part(config, "model_config", "max_model_len")),
        "vLLM's install path": str(package_folder("vllm")),
    }
    key |= {name: hidden(value) for name, value in factors.items() if name not in _HOME_VARIABLES}
    if hasattr(config, "compile_factors"):  # vLLM 0.35 gives each field; 0.25 only each section
        for section, fields in config.compile_factors().items():
            parts = fields.items() if isinstance(fields, dict) else [("", fields)]
            key |= {f"{section}.{name}".rstrip("."): hidden(value) for name, value in parts}
    else:
        for field in dataclasses.fields(config):
            if hasattr(section := getattr(config, field.name), "compute_hash"):
                key[field.name] = hidden(section.compute_hash())
    return key


def _gates(argv: Sequence[str], is_named: bool) -> tuple[str, ...]:
    """Return where a vLLM program can wait for its caches, or nothing for any other command.

    vLLM's launchers import `arg_utils` before they read a cache. Any other Python program is taken
    for a vLLM program only if `run` was given a recording of vLLM, and waits earlier.
    """
    program, start = os.path.basename(argv[0]), " ".join(argv[1:3])
    is_python = program.startswith("python") and not re.search(r"(^| )-[a-zA-Z]*[EIS]", start)
    if program == "vllm" or (is_python and start.startswith("-m vllm.entrypoints.")):
        gates: tuple[str, ...] = ("vllm.engine.arg_utils",)
    else:
        gates = ("torch", "triton", "kernelpkg") if is_python and is_named else ()
    is_installed = gates and os.path.isfile(f"{package_folder('vllm')}/engine/arg_utils.py")
    return gates if is_installed else ()


def _default() -> str:
    return f"{xdg_cache()}/vllm"


def _own_tuning() -> Iterator[Path]:
    """Yield where vLLM keeps its tuning results when no variable places them."""
    root = Path(os.environ.get("VLLM_CACHE_ROOT") or _default()).expanduser().absolute()
    yield from root.glob(f"flashinfer_autotune_cache/{flashinfer.version_pattern()}/*")
    yield flashinfer.own_tuning()  # a lone rank of vLLM 0.35 uses FlashInfer's store


ADAPTERS = (
    CacheAdapter(
        "vllm",
        "VLLM_CACHE_ROOT",
        _default,
        # With torch 2.11, vLLM would load a model that was compiled for another GPU or torch.
        binds=(*packages("vllm", "torch"), *triton.PACKAGES, *HOST_CODE, "gpu"),
        files=rf"{_MODEL}|{_GRAPHS}/(vllm_compile_cache\.py|artifact_.+)|modelinfos/[^/]+\.json",
        entry=rf"{_MODEL}|{_GRAPHS}",
        relocated=r".*/vllm_compile_cache\.py",
        relocate=relocate_index,
        hooks={
            "vllm.envs": take_home_out_of_key,
            "vllm.compilation.decorators": time_compiles,
            "vllm.model_executor.models.registry": time_model_infos,
            **vllm_slim.HOOKS,
        },
        gates=_gates,
    ),
    CacheAdapter(
        "vllm-autotune",
        "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR",
        lambda: "/dev/null",
        binds=(*packages("vllm"), *flashinfer.TUNED),
        verb="tuned",
        files=r".*\.json",
        rewrites=True,
        placement="private",
        also_in=_own_tuning,
    ),
)
