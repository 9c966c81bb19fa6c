"""Tell what FlashInfer will ask for of a recorded module, in a process that has not imported it.

A wrong guess that it will not ask costs only time: the module is then built when it is asked for.
"""

import functools
from contextlib import suppress
from pathlib import Path

from kernelpkg.adapters.flashinfer import installed, names, wheel
from kernelpkg.adapters.flashinfer.pristine import why_not_pristine
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError
from kernelpkg.host.facts import package_folder, package_version
from kernelpkg.model.arch import Arch
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources


def forecast(sources: Sources, host: Host, settings: Settings) -> Sources | None:
    """Return `sources` with the arch that FlashInfer compiles for here, or None if it will not."""
    manifest, gpu = sources.manifest, host.arch
    if manifest.archs and not gpu.best_of(manifest.archs):  # recorded on another GPU
        if manifest.name == names.FUSED_MOE and not _shares_moe(gpu, manifest.archs):
            return None
        arch = installed.compiled_arch(gpu, installed.cuda_version(settings.cuda))
        sources = sources._replace(manifest=manifest._replace(archs=(arch,)))
    if settings.flashinfer_wheel and _is_in_wheel(manifest.name, gpu):
        notes = Cache(settings).folder("flashinfer")
        return sources if wheel.why_other_flags() or _is_patched(notes) else None
    return sources


def _shares_moe(gpu: Arch, recorded: tuple[Arch, ...]) -> bool:
    """Return True if these GPUs have one fused MoE. Its name, unlike others, does not say."""
    return names.moe_backend(gpu) in map(names.moe_backend, recorded)


def _is_in_wheel(name: str, gpu: Arch) -> bool:
    with suppress(FormatError, OSError, ValueError):
        return any(gpu.best_of(wheel.archs_in(path, gpu)) for path in _libraries().get(name, ()))
    return False


@functools.cache
def _libraries() -> dict[str, list[Path]]:
    """Return the libraries of this release's wheel, by their modules' names."""
    found: dict[str, list[Path]] = {}
    release = (package_version(wheel.NAME) or "").partition("+")[0]
    if (top := package_folder(wheel.PACKAGE)) and release == package_version("flashinfer-python"):
        for path in Path(top).rglob("*.so"):
            found.setdefault(names.module_name(path.stem), []).append(path)
    return found


@functools.cache
def _is_patched(notes: Path) -> bool:
    return why_not_pristine(notes) is not None
