"""Making a bundle of compiled code, once the code is checked against what was asked for."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from build_farm.compile import elf
from build_farm.compile.signatures import place_kernels
from build_farm.compile.unit import Code, Unit
from build_farm.plan.cell import Cell
from kernelpkg.errors import BuildError
from kernelpkg.model import codec
from kernelpkg.model.bundle import LIBRARY_NAME, Bundle, File, Kernel, seal


def cubin_bundle(cell: Cell, codes: Mapping[Unit, Code], staged: Path, **record: Any) -> Bundle:
    """A cubin for each source. `record` is the rest of what `seal` takes."""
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
    declared = cell.sources.manifest.kernels
    places = place_kernels(declared, {file: code.kernels for file, code in cubins.items()})
    kernels = {name: Kernel(places[name], signature) for name, signature in declared.items()}
    images = {file: code.image for file, code in cubins.items()}
    return _stage(cell, images, staged, kernels=kernels, **record)


def library_bundle(
    cell: Cell, image: bytes, python_readers: Sequence[Unit], staged: Path, **record: Any
) -> Bundle:
    library = elf.read_library(image)
    if library.rpath:
        raise BuildError(
            f"the library has the rpath {library.rpath[0]}, which ties it to this machine",
            "remove it from link_flags",
        )
    requires = library.requires
    if cell.toolchain and cell.toolchain.tvm_ffi:
        requires["tvm-ffi"] = cell.toolchain.tvm_ffi
    if any("Py_LIMITED_API" not in " ".join(unit.flags) for unit in python_readers):
        requires["python"] = f"{sys.version_info.major}.{sys.version_info.minor}"
    images = {LIBRARY_NAME: image}
    return _stage(cell, images, staged, requires=requires, libraries=library.needed, **record)


def _stage(cell: Cell, images: Mapping[str, bytes], staged: Path, **record: Any) -> Bundle:
    staged.mkdir()
    for name, image in images.items():
        (staged / name).write_bytes(image)
    files = {name: File(codec.sha256(image), len(image)) for name, image in images.items()}
    return seal(cell.sources.manifest.name, cell.sources.recipe, cell.target, files, **record)
