"""Give the sources for a name such as `flashinfer/topk`, by running its generator."""

import importlib
import inspect
import sys
from typing import Any

from kernelpkg.adapters.flashinfer import hook, installed, names, release
from kernelpkg.adapters.flashinfer.describe import describe
from kernelpkg.errors import HostError, InputError, KernelpkgError
from kernelpkg.host import facts
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.patching import imported_modules
from kernelpkg.jit.serve import narrowed
from kernelpkg.model import user_toml
from kernelpkg.model.arch import Arch
from kernelpkg.model.host import Target
from kernelpkg.sources.local import Sources

_RECORD = "`kernelpkg record -o DIR -- COMMAND` writes its manifest"


def provide(name: str, target: Target, cpu: str | None = None) -> Sources:
    """Return a module's sources for a target, and serve it to FlashInfer in this process."""
    if target.arch is None:
        raise InputError(f"{name} is generated for one arch at a time", "name one with --arch")
    cuda = installed.cuda_version(target.cuda)
    arch = installed.compiled_arch(target.arch, cuda)
    try:
        with installed.seeing_cuda(cuda):
            _import_flashinfer(name)
            hook.serve_one(name)  # a generator may ask which modules are prebuilt
            with installed.seeing_arch(arch):
                generator = _find_generator(name, arch)
                with installed.seeing_cpu(cpu):
                    spec = _generate(name, generator)
                sources = describe(spec, cuda)
    except NotCovered as error:
        raise HostError(f"{name} is not covered: {error.message}", error.hint) from None
    except KernelpkgError:
        raise
    except Exception as error:  # generators refuse a target with errors of any type
        raise names.UnsupportedTarget(
            f"FlashInfer cannot generate {name} for {Target(arch, cuda)}: {_summary(error)}",
            "check that this module supports that arch and CUDA version",
        ) from None
    if (suited := narrowed(sources, arch)) is None:
        archs = ", ".join(map(str, sources.manifest.archs))
        raise names.UnsupportedTarget(
            f"FlashInfer builds {name} for {archs}, not {arch}", "name another arch"
        )
    hook.serve_one(suited.manifest.name)
    return suited


def _import_flashinfer(name: str) -> None:
    label = f"or, to download it with no FlashInfer, ask for {name}==VERSION"
    if facts.package_folder("flashinfer") is None:
        raise HostError(
            f"{name} needs FlashInfer, which is not installed",
            f"pip install flashinfer-python; {label}",
        )
    hook.watch()
    try:
        importlib.import_module("flashinfer")
    except KernelpkgError:
        raise
    except Exception as error:
        raise HostError(
            f"{name} needs FlashInfer, which cannot be imported: {_summary(error)}",
            f"`python -c 'import flashinfer'` shows why; {label}",
        ) from None
    if problem := release.why_not_attachable():
        raise HostError(problem, release.SUPPORTED)


def _find_generator(name: str, arch: Arch) -> Any:
    path = name.removeprefix(names.PREFIX).replace(":", ".")
    if path in names.SHORT_NAMES:
        path = names.generator_path(path, arch)
        if generator := _function_at(f"flashinfer.{path}"):
            return generator
        version = sys.modules["flashinfer"].__version__
        raise HostError(f"FlashInfer {version} has no {name} ({path})", "upgrade FlashInfer")
    if "." in path:
        if generator := _function_at(f"flashinfer.{path}") or _function_at(path):
            return generator
    else:
        for module in imported_modules("flashinfer"):
            if generator := vars(module).get(f"gen_{path}_module"):
                return generator
    raise InputError(
        f"unknown module {name!r}",
        f"{user_toml.nearest(path, names.SHORT_NAMES)} Or give a generator's import path, "
        f"as in flashinfer/jit.norm.gen_norm_module; for any other module, {_RECORD}",
    )


def _function_at(path: str) -> Any:
    """Return the function at an import path, or None."""
    module, _, function = path.rpartition(".")
    if not all(map(str.isidentifier, path.split("."))):
        return None
    try:
        found = getattr(importlib.import_module(module), function, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
    return found if callable(found) else None


def _generate(name: str, generator: Any) -> Any:
    signature = inspect.signature(generator)
    try:
        signature.bind()
    except TypeError:
        wanted = ", ".join(signature.parameters)
        raise InputError(f"the generator of {name} takes arguments: {wanted}", _RECORD) from None
    _forget_specs(generator)
    try:
        spec = generator()
    finally:
        _forget_specs(generator)
    if not isinstance(spec, release.spec_class()):
        raise InputError(f"{name} does not generate a module that nvcc builds", _RECORD)
    return spec


def _forget_specs(generator: Any) -> None:
    """Clear the generators' caches, which hold a spec for whichever target came first."""
    siblings = getattr(inspect.unwrap(generator), "__globals__", {})
    for function in (generator, *(f for name, f in siblings.items() if "gen_" in name)):
        if hasattr(function, "cache_clear"):
            function.cache_clear()


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()[:500]}"
