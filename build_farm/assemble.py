"""Stage a bundle of each kind, after checking its files against what was asked for."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from build_farm.compile.link import Linked
from build_farm.compile.packages import package_requirements, without_libtorch, without_torch
from build_farm.compile.signatures import place_kernels
from build_farm.compile.unit import Code, Scan, Unit
from build_farm.plan.cell import Cell
from kernelpkg.errors import BuildError, InputError
from kernelpkg.model import codec, elf, refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import LIBRARY_NAME, Bundle, File, seal
from kernelpkg.model.host import Target, version_tuple
from kernelpkg.model.limits import MIB
from kernelpkg.model.platform import Platform
from kernelpkg.sources.local import Sources


def cubin_bundle(cell: Cell, codes: Mapping[Unit, Code], staged: Path, **record: Any) -> Bundle:
    """Stage a cubin for each source. `record` holds further arguments for `seal`."""
    stems = [unit.stem for unit in codes]
    cubins = {}
    for stem, (unit, code) in zip(stems, codes.items(), strict=True):
        built = elf.cubin_arch(code.image)
        asked = cell.target.arch
        if asked is None or built not in (asked, asked._replace(suffix="")):
            raise BuildError(
                f"{unit.source} was compiled for {built}, which contradicts the target {asked}",
                "remove the flag that sets the arch",
            )
        cubins[f"{stem}.cubin" if stems.count(stem) == 1 else f"{stem}-{unit.seed}.cubin"] = code
    compiled = {file: code.kernels for file, code in cubins.items()}
    kernels = place_kernels(cell.sources.manifest, compiled)
    images = {file: code.image for file, code in cubins.items()}
    return _stage(cell, images, staged, kernels=kernels, **record)


def library_bundle(
    cell: Cell, linked: Linked, scans: Mapping[Unit, Scan], staged: Path, **record: Any
) -> Bundle:
    """Stage a library, with all that it requires of a host."""
    library = elf.read_library(linked.image)
    if library.rpath:
        raise BuildError(
            f"the library has the rpath {library.rpath[0]}, which ties it to this machine",
            "remove it from link_flags",
        )
    if by_path := [os.path.basename(name) for name in library.needed if "/" in name]:
        raise BuildError(
            f"the library would look for {by_path[0]} by its path on this machine",
            f"link it with -L and -l:{by_path[0]}, or build it with -Wl,-soname,{by_path[0]}",
        )
    _check_platform(library, cell.platform)
    requires = library.requires | package_requirements(
        library, record["inputs"].files, cell.sources
    )
    if cell.torch:
        record["inputs"], requires = without_torch(record["inputs"], requires)
        of_torch = dict(cell.torch.facts)
    else:
        record["inputs"], of_torch = without_libtorch(record["inputs"])
    requires |= of_torch
    is_extension = of_torch and not any(name.startswith("TVMFFI") for name in library.undefined)
    if cell.toolchain and cell.toolchain.tvm_ffi and not is_extension:
        requires["tvm-ffi"] = cell.toolchain.tvm_ffi
    python_readers = (unit for unit, scan in scans.items() if scan.reads_python)
    if not all(map(_has_limited_api, python_readers)):
        requires["python"] = f"{sys.version_info.major}.{sys.version_info.minor}"
    if cpu_flags := set(linked.cpu_flags).union(*(scan.cpu_flags for scan in scans.values())):
        requires["cpu-flags"] = " ".join(sorted(cpu_flags))
    # A later minor release adds symbols under the same soname. The first has none that others lack.
    if cell.target.cuda and cell.target.cuda.minor:
        record["symbols"] = {n: s for n, s in library.taken.items() if n.startswith("libcudart.")}
    images = {LIBRARY_NAME: linked.image}
    return _stage(cell, images, staged, requires=requires, libraries=library.needed, **record)


def _check_platform(library: elf.Library, platform: Platform) -> None:
    if platform.cpu not in (None, library.cpu):
        raise BuildError(
            f"the library is for {library.cpu}, and not {platform.cpu}", "check CXX and link_flags"
        )
    needed = library.requires.get("glibc", "")
    if platform.glibc and version_tuple(needed) > version_tuple(platform.glibc):
        raise BuildError(
            f"the library needs glibc {needed}, which is newer than {platform.glibc}",
            "remove what links it to this machine's glibc from link_flags, such as -L/usr/lib",
        )


def _has_limited_api(unit: Unit) -> bool:
    """Return True if the last flag that mentions Py_LIMITED_API defines it."""
    return re.findall(r"(-U ?)?Py_LIMITED_API", " ".join(unit.flags))[-1:] == [""]


def stage_files(
    sources: Sources,
    target: Target,
    staged: Path,
    arch_of: Callable[[Path], Arch | None] = lambda _file: None,
) -> Bundle:
    """Stage a `files` module. `arch_of` returns the arch that a file is for, or None for all."""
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
    """Copy a file, and return the hash of the bytes that were written."""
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


def _stage(cell: Cell, images: Mapping[str, bytes], staged: Path, **record: Any) -> Bundle:
    staged.mkdir()
    for name, image in images.items():
        (staged / name).write_bytes(image)
    files = {name: File(codec.sha256(image), len(image)) for name, image in images.items()}
    return seal(cell.sources.manifest.name, cell.sources.recipe, cell.target, files, **record)
