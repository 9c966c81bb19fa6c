"""A unit (one source with its flags), and the results of preprocessing and compiling it."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from build_farm.compile import targets
from build_farm.compile.functions import functions_in
from build_farm.compile.signatures import Kernels, needs_types
from build_farm.compile.task_dir import Task, expand, link_to
from kernelpkg.errors import InputError
from kernelpkg.model import codec
from kernelpkg.model.arch import Arch
from kernelpkg.model.identity import Inputs
from kernelpkg.model.manifest import Manifest

HOST_SUFFIXES = (".cc", ".cpp", ".cxx")
# `balance` gives the same machine code, a little larger. `size` can take a sixth of a unit's time.
_QUICKER = {"--compress-mode=size": "--compress-mode=balance"}


class Unit(NamedTuple):
    source: str
    form: str  # "cubin", or for a library "cuda" or "host"
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    system_include_dirs: tuple[str, ...]
    functions: tuple[tuple[str, str], ...] = ()  # the kernels to instantiate, with their C++ names
    needs_types: bool = False  # its kernels' C++ types are to be read

    @property
    def stem(self) -> str:
        """The source's name, made safe for a shell and for a bundle."""
        name = os.path.splitext(os.path.basename(self.source))[0]
        return re.sub(r"\W", "_", name, flags=re.A)[:150]

    @property
    def seed(self) -> str:
        """A hash that keeps the private symbols of two sources apart, in place of their paths."""
        return codec.digest_of(self.source)[:16]

    @property
    def arguments(self) -> list[str]:
        return list(map(expand, self.flags))

    @property
    def search(self) -> tuple[list[str], list[str]]:
        """The plain and the system search folders, as paths inside a task's folder."""
        return list(map(link_to, self.include_dirs)), list(map(link_to, self.system_include_dirs))


class Scan(NamedTuple):
    """A preprocessed unit. The `compile` task gives its code, which is cached under `key`."""

    inputs: Inputs
    key: str
    reads_python: bool = False
    cpu_flags: tuple[str, ...] = ()
    size: int = 0
    compile: Task | None = None


class Code(NamedTuple):
    """A cubin or an object file. For a cubin, `kernels` has each kernel's parameter types.

    `inputs` is what the tools read besides the preprocessed text, such as the file of an `.incbin`.
    """

    image: bytes
    kernels: Kernels
    inputs: Inputs = Inputs({})


def units_of(manifest: Manifest, arch: Arch) -> Iterator[Unit]:
    for source in manifest.sources:
        if manifest.kind == "library" and source.endswith(HOST_SUFFIXES):
            form, flags = "host", manifest.source_flags.get(source, manifest.cxx_flags)
        elif manifest.kind == "cubin" or source.endswith(".cu"):
            form = "cubin" if manifest.kind == "cubin" else "cuda"
            choose = targets.only_arch if form == "cubin" else targets.with_arch
            flags = choose(manifest.source_flags.get(source, manifest.flags), arch)
            flags = tuple(_QUICKER.get(flag, flag) for flag in flags)
        else:
            raise InputError(
                f"cannot tell how to compile {source}",
                "a library's sources end in .cu, .cc, .cpp or .cxx; headers need not be listed",
            )
        search = manifest.include_dirs, manifest.system_include_dirs
        # A cubin module with no kernels is one whose kernels `init` is to find.
        reads_types = form == "cubin" and (needs_types(manifest) or not manifest.kernels)
        yield Unit(source, form, flags, *search, functions_in(manifest, source), reads_types)
