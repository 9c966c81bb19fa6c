"""Building a `files` bundle, which needs no compiler."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from kernelpkg.errors import BuildError, InputError
from kernelpkg.model import refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle, File, seal
from kernelpkg.model.host import Target
from kernelpkg.model.limits import MIB
from kernelpkg.sources.local import Sources


def stage_files(
    sources: Sources,
    target: Target,
    staged: Path,
    arch_of: Callable[[Path], Arch | None] = lambda _file: None,
) -> Bundle:
    """Copy a module's files into `staged`. `arch_of` puts a file in the part for one arch."""
    manifest = sources.manifest
    files = {}
    for member, expected in sources.digests.items():
        original, copy = sources.locate(refs.join(manifest.sources[0], member)), staged / member
        copy.parent.mkdir(parents=True, exist_ok=True)
        if _copy(original, copy) != expected:
            raise BuildError(
                f"{original} changed during the build", "build again, once nothing is writing to it"
            )
        files[member] = File(expected, copy.stat().st_size, arch_of(copy))
    staged.mkdir(exist_ok=True)
    return seal(manifest.name, sources.recipe, target, files, requires=manifest.requires)


def _copy(original: str, copy: Path) -> str:
    """Gives the hash of the bytes that were written."""
    digest = hashlib.sha256()
    try:
        source = open(original, "rb")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {original}: {error.strerror}", "build again") from None
    with source, copy.open("wb") as sink:
        while chunk := source.read(MIB):
            digest.update(chunk)
            sink.write(chunk)
    return digest.hexdigest()
