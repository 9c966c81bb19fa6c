"""Read a tool's compile commands, and separate out what depends on the machine or target."""

import functools
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Iterable
from typing import Any, NamedTuple

from kernelpkg.jit.adapter import NotCovered
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.flags import split_search_dirs, tokenize

TOOLKIT = "$cuda_home"  # stands for the CUDA toolkit's folder

_SEARCH = re.compile(r"(-I|-isystem )(/.*|\$cuda_home.*)")
_PLAIN = re.compile(r"[\w=,.+-]+")


class Command(NamedTuple):
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    system_include_dirs: tuple[str, ...]
    archs: tuple[Arch, ...]


def read_command(items: Iterable[str], common: Iterable[str] = ()) -> Command:
    """Parse the shell text that a tool writes for ninja. `$common_*` stands for `common`."""
    expanded = (
        each for item in items for each in (common if item.startswith("$common_") else [item])
    )
    kept: list[str] = []
    archs: list[Arch] = []
    for name, value, words in tokenize(split(expanded)):
        if name in ("-gencode", "-arch"):
            archs += map(parse_arch, re.findall(r"sm_[0-9]+[af]?", value))
        elif name != "-ccbin":
            kept += words
    return Command(*split_search_dirs(kept), tuple(dict.fromkeys(archs)))


def split(items: Iterable[str]) -> list[str]:
    """Return the words that the compiler would get. A search folder with spaces stays whole."""
    words: list[str] = []
    for item in items:
        if (search := _SEARCH.fullmatch(item)) and " -" not in item:
            words += search[1].strip(), search[2]
        elif _PLAIN.fullmatch(item):  # the usual case; shlex would slow a hit down
            words.append(item)
        else:
            try:
                words += shlex.split(item.replace("$$", "$"))
            except ValueError as error:
                raise NotCovered(f"its flag {item!r} cannot be read: {error}") from None
    return words


@functools.cache
def _supplied_folders(tvm_ffi: Any) -> set[str]:
    python = sysconfig.get_path("include"), sysconfig.get_path("include", "posix_prefix")
    folders = {"/usr/include", *python}
    if tvm_ffi:
        folders |= {tvm_ffi.libinfo.find_include_path(), tvm_ffi.libinfo.find_dlpack_include_path()}
    return folders


def without_supplied(folders: Iterable[str]) -> tuple[str, ...]:
    """Drop the folders that the farm supplies: the system's, CUDA's, Python's and tvm-ffi's."""
    return tuple(
        folder
        for folder in dict.fromkeys(folders)
        if folder not in _supplied_folders(sys.modules.get("tvm_ffi"))
        and not folder.startswith(TOOLKIT)
        and not os.path.exists(f"{folder}/cuda_runtime.h")
    )


def is_toolkit_libraries(flag: str) -> bool:
    """Return True for a -L of CUDA's libraries, which the farm supplies."""
    return flag.startswith("-L") and (
        TOOLKIT in flag
        or any(os.path.exists(f"{flag[2:]}/{name}") for name in ("libcuda.so", "libcudart.so"))
    )
