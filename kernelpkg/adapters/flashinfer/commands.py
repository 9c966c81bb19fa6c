"""FlashInfer's compile commands, without what belongs to the machine or to the target."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from kernelpkg.errors import HostError
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.flags import split_search_dirs

_SEARCH = re.compile(r"(-I|-isystem )(/.*|\$cuda_home.*)")
_PLAIN = re.compile(r"[\w=,.+-]+")
_ARCH = re.compile(r"(?:-gencode|--generate-code|-arch|--gpu-architecture)(?:=(.*))?")
_HOST_COMPILER = re.compile(r"(?:-ccbin|--compiler-bindir)(?:=(.*))?")


class NotCovered(HostError):
    """A module that kernelpkg cannot stand for, and that FlashInfer must build by itself."""


class Command(NamedTuple):
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    system_include_dirs: tuple[str, ...]
    archs: tuple[Arch, ...]


def read_command(items: Iterable[str], common: Iterable[str]) -> Command:
    """`items` are as FlashInfer writes them for ninja: shell text, with a variable for `common`."""
    expanded = (
        each for item in items for each in (common if item.startswith("$common_") else [item])
    )
    kept: list[str] = []
    archs: list[Arch] = []
    words = iter(split(expanded))
    for word in words:
        if option := _ARCH.fullmatch(word):
            archs += map(parse_arch, re.findall(r"sm_[0-9]+[af]?", option[1] or next(words, "")))
        elif option := _HOST_COMPILER.fullmatch(word):
            if not option[1]:
                next(words, None)
        else:
            kept.append(word)
    return Command(*split_search_dirs(kept), tuple(dict.fromkeys(archs)))


def split(items: Iterable[str]) -> list[str]:
    """The words that a compiler would get. A search folder stays whole, though it has spaces."""
    words: list[str] = []
    for item in items:
        if (search := _SEARCH.fullmatch(item)) and " -" not in item:
            words += search[1].strip(), search[2]
        elif _PLAIN.fullmatch(item):  # nearly all are, and shlex is slow enough to show in a hit
            words.append(item)
        else:
            try:
                words += shlex.split(item.replace("$$", "$"))
            except ValueError as error:
                raise NotCovered(f"its flag {item!r} cannot be read: {error}") from None
    return words
