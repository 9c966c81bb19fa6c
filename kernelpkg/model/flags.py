"""Split compiler flags into options, and separate the search folders from the rest."""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model import refs
from kernelpkg.model.user_toml import texts_of

TO_GXX = ("-Xcompiler", "--compiler-options", "-Xpreprocessor")  # pass their value on to g++

_FORWARDING = ("-Xcompiler", "--compiler-options", "-Xptxas", "--ptxas-options", "-Xlinker")
# Options that take a value, as `-name=value` or `-name value`. _JOINED ones also allow `-Ivalue`.
_JOINED = r"(-[DUI]|-isystem|--include-path|--system-include|(?:-t|--threads)(?==?[0-9]*$))=?(.*)"
_SEPARATE = (
    r"(-X\w+|--\w+-options|-arch|-code|-gencode|--gpu-\w+|--generate-code|-include|--pre-include"
    r"|-ccbin|--compiler-bindir|-rdc|--relocatable-device-code|-x|--machine"
    r"|--?(?:std|maxrregcount|diag-\w+|ftz|fmad|prec-\w+|Werror|optimize|default-stream))"
    r"(?:=(.*))?"
)
_SHORT_NAMES = {
    "--compiler-bindir": "-ccbin",
    "--compiler-options": "-Xcompiler",
    "--device-c": "-dc",
    "--generate-code": "-gencode",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--include-path": "-I",
    "--pre-include": "-include",
    "--ptxas-options": "-Xptxas",
    "--relocatable-device-code": "-rdc",
    "--system-include": "-isystem",
    "--threads": "-t",
}


class Option(NamedTuple):
    name: str  # in its short spelling; the whole word, if it is not known to take a value
    value: str  # empty if it takes none
    words: tuple[str, ...]  # as they were written


class Flags(NamedTuple):
    flags: tuple[str, ...]
    include_dirs: tuple[str, ...]
    system_include_dirs: tuple[str, ...]


def tokenize(flags: Iterable[str]) -> Iterator[Option]:
    """Yield each option of an nvcc or g++ command line, with its value."""
    pending = list(flags)[::-1]
    while pending:
        word = pending.pop()
        match = re.fullmatch(_JOINED, word) or re.fullmatch(_SEPARATE, word)
        name, value = match.groups("") if match else (word, "")
        words = [word]
        # -Werror and -t take a value in nvcc, but not in g++.
        is_bare = name in ("-Werror", "-t") and pending and pending[-1].startswith("-")
        if match and pending and not (value or is_bare):
            words.append(value := pending.pop())
        yield Option(_SHORT_NAMES.get(name, name), value, tuple(words))


def flags_of(value: object, key: str) -> tuple[str, ...]:
    """Split a manifest's flags as a shell would. In a list, split only items like "-DA -O3"."""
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


def written(flags: tuple[str, ...]) -> list[str] | str:
    """Return `flags` as a manifest's value that `flags_of` reads back whole.

    That is a list, unless an item has white space. Then it is one string, quoted as for a shell.
    """
    return shlex.join(flags) if any(re.search(r"\s", flag) for flag in flags) else list(flags)


def split_search_dirs(flags: Iterable[str]) -> Flags:
    """Take out the search folders, which the recipe lists apart, and drop `--threads`."""
    kept: list[str] = []
    plain: list[str] = []
    system: list[str] = []
    for name, value, words in tokenize(flags):
        if name in ("-I", "-isystem"):
            (plain if name == "-I" else system).extend(filter(None, value.split(",")))
        elif name != "-t":
            _check_visible(words)
            kept += filter(None, words)
    return Flags(tuple(kept), tuple(plain), tuple(system))


def named_paths(flags: Iterable[str]) -> Iterator[str]:
    """Yield each part of `flags` that may be a path, as a ref."""
    for flag in flags:
        for word in re.split(r"[,=]", flag):
            word = re.sub(r"^-[LT]", "", word)  # noqa: PLW2901
            if word and not word.startswith("-"):
                yield refs.tidy(word.replace("${.}", "."))


def _check_visible(words: tuple[str, ...]) -> None:
    """Refuse an option that adds an input which the recipe would not record."""
    text = " ".join(words)
    is_forwarded = text.startswith((*_FORWARDING, "-Wl,", "-Wp,"))
    words = (text,) if is_forwarded else words
    names_file = any(word.startswith(("@", "--options-file", "-optf")) for word in words)
    if names_file or (is_forwarded and re.search("[=, ]@", text)):
        raise InputError(f"the flag {text!r} reads flags from a file", "list them in the manifest")
    for_gxx = text.startswith((*TO_GXX, "-iquote", "-idirafter"))
    if for_gxx and re.search(r"(?:^|[=, ])-(?:I|isystem|iquote|idirafter)", text):
        raise InputError(f"the flag {text!r} hides a search folder", "put it in include_dirs")
