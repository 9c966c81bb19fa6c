"""Give the sources for a name such as `flashinfer/topk`, by running its generator."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kernelpkg import log
from kernelpkg.adapters.flashinfer import hook, installed, names, release
from kernelpkg.adapters.flashinfer.defaults import Failure, default_specs
from kernelpkg.adapters.flashinfer.describe import describe
from kernelpkg.errors import HostError, InputError, KernelpkgError
from kernelpkg.host import facts
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.patching import imported_modules
from kernelpkg.jit.serve import narrowed
from kernelpkg.model import user_toml
from kernelpkg.model.arch import Arch, Cuda
from kernelpkg.model.host import Target
from kernelpkg.sources.local import Sources

_RECORD = "`kernelpkg record -o DIR -- COMMAND` writes its manifest"


def provide(name: str, target: Target, cpu: str | None = None) -> Sources:
    """Return a module's sources for a target, and serve it to FlashInfer in this process."""
    arch, cuda = _compiled_for(name, target)
    with _generating(name, arch, cuda, cpu):
        sources = describe(_generate(name, _find_generator(name, arch)), cuda)
    if (suited := narrowed(sources, arch)) is None:
        archs = ", ".join(map(str, sources.manifest.archs))
        raise names.UnsupportedTarget(
            f"FlashInfer builds {name} for {archs}, not {arch}", "name another arch"
        )
    hook.serve_one(suited.manifest.name)
    return suited


def provide_default(target: Target, cpu: str | None = None) -> dict[str, Sources]:
    """Return the sources of FlashInfer's default set for a target, by the modules' names."""
    return _default_set(*_compiled_for(names.DEFAULT, target), cpu or os.uname().machine)


@functools.cache
def _default_set(arch: Arch, cuda: Cuda, cpu: str) -> dict[str, Sources]:
    found: dict[str, Sources] = {}
    left_out: dict[str, list[str]] = {}  # by the reason
    hook.serve_one(names.FUSED_MOE)  # the generic one, even on an H100
    with _generating(names.DEFAULT, arch, cuda, cpu):
        for spec in default_specs():
            try:
                if isinstance(spec, Failure):
                    raise NotCovered(_summary(spec.error))
                if suited := narrowed(describe(spec, cuda), arch):
                    found[suited.manifest.name] = suited
            except NotCovered as error:
                left_out.setdefault(error.message, []).append(spec.name)
    for reason, (first, *rest) in left_out.items():
        more = f" and {len(rest)} more" if rest else ""
        log.warn(f"{names.DEFAULT} for {arch} leaves out {first}{more}: {reason}")
    if not found:
        raise names.UnsupportedTarget(f"{names.DEFAULT} is empty for {arch}", "name another arch")
    return found


def _compiled_for(name: str, target: Target) -> tuple[Arch, Cuda]:
    if target.arch is None:
        raise InputError(f"{name} is generated for one arch at a time", "name one with --arch")
    cuda = installed.cuda_version(target.cuda)
    return installed.compiled_arch(target.arch, cuda), cuda


@contextmanager
def _generating(name: str, arch: Arch, cuda: Cuda, cpu: str | None) -> Iterator[None]:
    """Import FlashInfer, make it see this target, and turn its errors into kernelpkg's."""
    try:
        with installed.seeing_cuda(cuda):
            _import_flashinfer(name)
            hook.serve_one(name)  # a generator may ask which modules are prebuilt
            with installed.seeing_arch(arch), installed.seeing_cpu(cpu):
                yield
    except NotCovered as error:
        raise HostError(f"{name} is not covered: {error.message}", error.hint) from None
    except KernelpkgError:
        raise
    except Exception as error:  # generators refuse a target with errors of any type
        raise names.UnsupportedTarget(
            f"FlashInfer cannot generate {name} for {Target(arch, cuda)}: {_summary(error)}",
            "check that this module supports that arch and CUDA version",
        ) from None


def _import_flashinfer(name: str) -> None:
    label = f"or, to download it with no FlashInfer, ask for {name}==VERSION"
    if name == names.DEFAULT:
        label = "or, to download it with no FlashInfer, give a lock file and no MODULE"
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
