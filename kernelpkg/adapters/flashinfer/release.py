"""Tell whether the imported FlashInfer has the loader that the hook was written for."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

SUPPORTED = "install FlashInfer 0.6.14 or newer, or upgrade kernelpkg"

_SPEC_NEEDS = ("build_and_load", "build", "load", "aot_path", "jit_library_path")
_FLAG_NEEDS = ("build_common_cflags", "build_cflags", "build_cuda_cflags", "parse_env_flags")
_PARAMETERS = {"build_and_load": ["self"], "load": ["self", "so_path"]}
_ARTIFACT_FIELDS = ["provider_id", "path", "cuda_architectures"]


def spec_class() -> Any:
    core = sys.modules.get("flashinfer.jit.core")
    return getattr(core, "JitSpecNvcc", None) or getattr(core, "JitSpec", None)


def why_not_attachable() -> str | None:
    version = getattr(sys.modules["flashinfer"], "__version__", "of an unknown version")
    problem = next(_problems(), None)
    return problem and f"cannot attach to FlashInfer {version}: {problem}"


def _problems() -> Iterator[str]:
    """Yield each difference. Take only the first, since a later check relies on the earlier."""
    spec = spec_class()
    flags, env = (sys.modules.get(f"flashinfer.jit.{name}") for name in ("cpp_ext", "env"))
    yield from (f"it has no JitSpec.{name}" for name in _SPEC_NEEDS if not hasattr(spec, name))
    yield from (f"it has no jit.cpp_ext.{name}" for name in _FLAG_NEEDS if not hasattr(flags, name))
    if env is None:
        yield "it has no jit.env"
    for name, expected in _PARAMETERS.items():
        if _parameters(getattr(spec, name)) != expected:
            yield f"its JitSpec.{name} takes other arguments"
    for name in ("aot_path", "aot_artifacts"):
        if hasattr(spec, name) and not isinstance(getattr(spec, name), property):
            yield f"its JitSpec.{name} is not a property"
    if _parameters(getattr(env, "get_aot_artifacts", None)) not in ([], ["module_name"]):
        yield "its jit.env.get_aot_artifacts takes other arguments"
    uses_artifacts = hasattr(spec, "aot_artifacts") or hasattr(env, "get_aot_artifacts")
    if uses_artifacts and _parameters(getattr(env, "AOTArtifact", None)) != _ARTIFACT_FIELDS:
        yield "its jit.env.AOTArtifact has other fields"


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if callable(function) else []
