"""Find a module's libraries in `flashinfer-jit-cache`, if they are what would be compiled here.

FlashInfer takes them by name alone. The wheel does not say which sources it is from, only which
release. So it is used if that release is installed untouched, and made the module in the usual way.

Up to 0.6 the wheel has one library for all archs. From 0.7 it finds a provider wheel for each arch.
"""

import inspect
import mmap
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from kernelpkg import log
from kernelpkg.adapters.flashinfer import installed
from kernelpkg.adapters.flashinfer.pristine import name_in_package, why_not_pristine
from kernelpkg.errors import FormatError
from kernelpkg.host import libraries, probe
from kernelpkg.host.facts import package_folder
from kernelpkg.model.arch import Arch, parse_arch, parse_archs, parse_cuda
from kernelpkg.model.elf import Library
from kernelpkg.model.fatbin import embedded_archs
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.settings import Settings

NAME = "flashinfer-jit-cache"
PACKAGE = "flashinfer_jit_cache"

_AS_GENERATED = "_kernelpkg_as_generated"  # an attribute of a spec that FlashInfer made: its repr
_RELAYS = ("kernelpkg.", "flashinfer.jit.core", "flashinfer.api_logging")
_FLAGS = ("FLASHINFER_EXTRA_CFLAGS", "FLASHINFER_EXTRA_CUDAFLAGS", "FLASHINFER_EXTRA_LDFLAGS")


class Prebuilt(NamedTuple):
    """One library of the wheel."""

    path: Path
    version: str  # as in 0.7.2+cu130
    commit: str | None
    archs: frozenset[str] | None  # its provider's, as in sm90a; None if it has no provider


def is_installed() -> bool:
    return PACKAGE in sys.modules  # FlashInfer imports it


def note_origin(spec: Any) -> None:
    """Remember a new spec as it is, if one of FlashInfer's generators is making it.

    Anyone may give their own sources, flags or attention variant a name that the wheel has.
    """
    frame = inspect.currentframe()
    while frame and _only_relays(frame):
        frame = frame.f_back
    if frame and name_in_package(frame.f_globals.get("__file__", "")):
        setattr(spec, _AS_GENERATED, None if why_other_flags() else repr(spec))


def _only_relays(frame: FrameType) -> bool:
    """Return True if a function takes a module's name and content from its caller."""
    code = frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return (
        frame.f_globals.get("__name__", "").startswith(_RELAYS)
        or "_customize_" in code.co_name
        or "jit_args" in parameters  # a wrapper's own attention variant
        or bool(code.co_flags & inspect.CO_VARARGS)  # a decorator
    )


def find(name: str, settings: Settings, spec: Any = None) -> list[Prebuilt]:
    """Return a module's libraries, which serve each GPU here, or none. Warn of any refused."""
    if not (is_installed() and settings.flashinfer_wheel and (held := list(_held(name)))):
        return []
    hosts = _hosts(settings)
    try:
        chosen = [_best_for(host.arch, held) for host in hosts]
        problem = next(filter(None, _problems(chosen, hosts, settings, spec)), None)
    except (FormatError, OSError, ValueError) as error:
        problem = f"its library of {name} cannot be read: {error}"
    if problem:
        refuse(problem)
    return [] if problem else list(dict.fromkeys(filter(None, chosen)))


def refuse(problem: str) -> None:
    log.warn_once(f"{NAME} is not used: {problem}")


def _held(name: str) -> Iterator[Prebuilt]:
    env, top = installed.part("jit.env"), sys.modules[PACKAGE]
    if hasattr(env, "FLASHINFER_AOT_PROVIDERS"):
        places = [
            (p.jit_cache_dir, p.version, f".providers.{p.provider_id}", p.cuda_architectures)
            for p in env.FLASHINFER_AOT_PROVIDERS
            if name in p.modules
        ]
    else:
        places = [(top.get_jit_cache_dir(), top.__version__, "", None)]
    for folder, version, below, archs in places:
        if os.path.isfile(path := Path(folder, name, f"{name}.so")):
            yield Prebuilt(path, version, _commit(sys.modules.get(PACKAGE + below, top)), archs)


def _commit(package: Any) -> str | None:
    commit = getattr(package, "__git_commit__", None) or getattr(package, "__git_version__", None)
    return None if commit == "unknown" else commit


def _hosts(settings: Settings) -> list[Host]:
    """Return this machine's hosts. With no GPU, FlashInfer's arch list declares them."""
    if settings.arch or probe.visible_gpus():
        return probe.find_hosts(settings)
    listed = installed.part("jit.core").current_compilation_context.TARGET_CUDA_ARCHS
    return [probe.host_of(parse_arch(f"{major}{minor}"), settings.cuda) for major, minor in listed]


def _best_for(gpu: Arch, held: list[Prebuilt]) -> Prebuilt | None:
    by_arch = {arch: each for each in held for arch in _archs(each, gpu)}
    return by_arch[best] if (best := gpu.best_of(by_arch)) else None


def _archs(library: Prebuilt, gpu: Arch) -> set[Arch]:
    return archs_in(library.path, gpu) if library.archs is None else set(parse_archs(library.archs))


def archs_in(path: Path, gpu: Arch) -> set[Arch]:
    """Return the archs that a library has code for. One with no GPU code suits `gpu`."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        archs = embedded_archs(data)
    return {gpu} if archs is None else archs


def _problems(
    chosen: list[Prebuilt | None], hosts: list[Host], settings: Settings, spec: Any
) -> Iterator[str | None]:
    """Yield the result of each check, the cheapest first."""
    if settings.lock:
        yield "a lock file allows only the bundles that it pins"
    yield why_other_flags()
    for library, host in zip(chosen, hosts, strict=True):
        yield _why_unfit(library, host) if library else f"it has no code for {host.arch}"
    if spec and getattr(spec, _AS_GENERATED, None) != repr(spec):
        yield f"{spec.name} was made or changed outside FlashInfer's generators"
    yield _why_other_folders()
    yield why_not_pristine(installed.part("jit.env").FLASHINFER_CACHE_DIR / "kernelpkg")


def _why_unfit(library: Prebuilt, host: Host) -> str | None:
    release = installed.part("version")
    label = re.fullmatch(rf"{re.escape(release.__version__)}\+(cu[1-9][0-9]{{2}})", library.version)
    if not label:
        return f"it is {library.version}, and no CUDA build of FlashInfer {release.__version__}"
    if library.commit not in (None, here := _commit(release)):
        return (
            f"it is from commit {library.commit!s:.12}, and FlashInfer from {here or 'another':.12}"
        )
    built, cuda = parse_cuda(label[1]), installed.cuda_version(host.cuda)
    if built.major != cuda.major:
        return f"it is for CUDA {built}, and this is CUDA {cuda}"
    image = libraries.read_library_file(str(library.path))
    reason = why_not("library", Target(None, built), image.requires, host)
    if built > cuda:
        reason = reason or _why_too_new(image)
    return reason and f"it does not suit this host: {reason}"


def _why_too_new(image: Library) -> str | None:
    """Return a reason if CUDA's libraries here lack a function. A call would kill the process."""
    for soname, taken in image.taken.items():
        if soname.startswith(("libcu", "libnv")) and (found := libraries.lacking(soname, taken)):
            path, symbols = found
            return f"{path} has no {symbols}"
    return None


def why_other_flags() -> str | None:
    debug = (
        "FLASHINFER_JIT_DEBUG" if "FLASHINFER_JIT_DEBUG" in os.environ else "FLASHINFER_JIT_VERBOSE"
    )
    given = [name for name in _FLAGS if os.environ.get(name, "").strip()]
    given += (name for name in (debug, "FLASHINFER_JIT_LINEINFO") if os.environ.get(name) == "1")
    return f"{given[0]} changes the flags" if given else None


def _why_other_folders() -> str | None:
    """Return a reason if a program has pointed FlashInfer at sources outside its package."""
    data = os.path.realpath(f"{package_folder('flashinfer')}/data")
    for name, value in vars(installed.part("jit.env")).items():
        if name.endswith(("_CSRC_DIR", "_INCLUDE_DIR", "_INCLUDE_DIRS")):
            for folder in value if isinstance(value, list | tuple) else [value]:
                if not any(os.path.realpath(parent) == data for parent in Path(folder).parents):
                    return f"FlashInfer's {name} has been set to {folder}"
    return None
