"""Compiler flags: split as typed, with the noise dropped and the search folders taken out."""

import re
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model.user_toml import texts_of

_FORWARDING = ("-Xcompiler", "--compiler-options", "-Xptxas", "--ptxas-options", "-Xlinker")
_SEARCH = r"(-I|--include-path|-isystem|--system-include)=?(.*)"
_THREADS = r"(?:--threads|-t)=?([0-9]*)"


class Flags(NamedTuple):
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    system_include_dirs: tuple[str, ...]


def flags_of(value: object, key: str) -> tuple[str, ...]:
    """One string is split as a shell would. In a list, only an item like "-DA -O3" is."""
    flags: list[str] = []
    for item in texts_of(value, key):
        forwarded = bool(flags) and flags[-1] in _FORWARDING
        is_several = re.match(r"-(?![DIL])[\w+-]+\s|-[DIL]\S+(\s+(-[A-Z]|--?[a-z]{2})\S*)+$", item)
        if isinstance(value, list) and (forwarded or not is_several):
            flags.append(re.sub(r"^(-[DIL])\s+", r"\1", item))
            continue
        try:
            flags += shlex.split(item)
        except ValueError as error:
            raise InputError(f"cannot split {key}: {error}", "write one flag per item") from None
    return tuple(flags)


def split_search_dirs(flags: Iterable[str]) -> Flags:
    """Separate the search folders, which identity must know, and drop the job counts."""
    kept: list[str] = []
    plain: list[str] = []
    system: list[str] = []
    words = iter(flags)
    for flag in words:
        if search := re.fullmatch(_SEARCH, flag):
            folders = system if "system" in search[1] else plain
            folders += filter(None, (search[2] or next(words, "")).split(","))
        elif threads := re.fullmatch(_THREADS, flag):
            if not threads[1]:
                next(words, None)
        else:
            group = [flag, next(words, "")] if flag in _FORWARDING else [flag]
            _check_visible(group)
            kept += filter(None, group)
    return Flags(tuple(kept), tuple(plain), tuple(system))


def _check_visible(group: list[str]) -> None:
    """Refuse a flag that would change the build in a way that the identity cannot see."""
    text = " ".join(group)
    is_forwarded = text.startswith((*_FORWARDING, "-Wl,", "-Wp,"))
    if text.startswith(("@", "--options-file", "-optf")) or (
        is_forwarded and re.search("[=, ]@", text)
    ):
        raise InputError(f"the flag {text!r} reads flags from a file", "list them in the manifest")
    for_gcc = text.startswith((*_FORWARDING[:2], "-iquote", "-idirafter"))
    if for_gcc and re.search(r"(?:^|[=, ])-(?:I|isystem|iquote|idirafter)", text):
        raise InputError(f"the flag {text!r} hides a search folder", "put it in include_dirs")
