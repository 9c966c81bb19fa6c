"""Find and read this machine's shared libraries, without loading them."""

import functools
import mmap
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder
from kernelpkg.host import facts, toolkits
from kernelpkg.model.elf import Library, cpu_of, read_library
from kernelpkg.model.limits import MIB


def read_library_file(path: str) -> Library:
    with open(path, "rb") as file:
        if not os.fstat(file.fileno()).st_size:
            raise FormatError(f"{path} is empty")
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            return read_library(image)


def cpu_of_file(path: str) -> str | None:
    """Return the CPU of a library, an archive or an object file, or None for any other file."""
    try:
        with open(path, "rb") as file:
            start = file.read(MIB)
    except OSError:
        return None
    is_archive = start.startswith(b"!<arch>\n")
    return cpu_of(start[start.find(b"\x7fELF") :] if is_archive else start)


def wheel_folders() -> Iterator[str]:
    yield from (f"{wheel}/lib" for wheel in toolkits.wheel_folders())


def toolkit_folders() -> Iterator[str]:
    on_path = (f"{folder}/.." for folder in os.get_exec_path() if os.path.isfile(f"{folder}/nvcc"))
    named = *toolkits.named_folders(), *toolkits.environment_folders()
    for root in (*named, *on_path, *toolkits.system_folders()):
        yield from (f"{root}/lib64", f"{root}/lib")
        yield from (f"{root}/targets/{cpu}/lib" for cpu in list_folder(f"{root}/targets"))


def lacking(soname: str, taken: Iterable[str]) -> tuple[str, str] | None:
    """Return the path of this CUDA library and up to three of `taken` that it lacks, or None."""
    if (found := _exports(soname)) and (missing := sorted(set(taken) - found[1])):
        return found[0], ", ".join(missing[:3])
    return None


@functools.cache
def _exports(soname: str) -> tuple[str, frozenset[str]] | None:
    """Return the path and symbols of the CUDA library that this process has or would get."""
    configured = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = chain(wheel_folders(), configured, toolkit_folders())
    for path in chain(
        filter(None, [facts.mapped_file(soname)]), (f"{f}/{soname}" for f in folders)
    ):
        with suppress(OSError, FormatError):
            return path, frozenset(read_library_file(path).defined)
    return None
