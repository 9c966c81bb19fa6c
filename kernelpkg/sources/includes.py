"""Scan C++ text for the headers that it may include, under any condition. No I/O.

Each caller has its own rules for where to look a name up.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

_DIRECTIVE = re.compile(
    rb"#[ \t]*(if|elif|define|include_next|include|import|embed)\b((?:[^\n\\]+|\\\r?\n?)*)"
)
_COMMENT = re.compile(rb"/\*.*?\*/|\\\r?\n", re.S)
_TOKEN = rb'<[\w./+ -]+>|"[^"\n\\]+"'
INCLUDED = re.compile(rb'\s*(<[^>\n]+>|"[^"\n]+")')
_TESTED = re.compile(rb"\(\s*(%s|[\w./+-]+\.[A-Za-z]\w*)\s*\)" % _TOKEN)
_WRAPPED = re.compile(rb"__has_include\w*\s*\(\s*(%s)" % _TOKEN)
_DEFINED = re.compile(rb"\s*\w+[\s=]+(%s|[\w./+-]+\.[A-Za-z]\w*)\s*(?://.*)?" % _TOKEN)
_COMPUTED_TEST = re.compile(rb"__has_include\w*\s*\(\s*\w")
# A macro that makes a string of an argument, or puts anything but a plain name in brackets.
_BUILDS_NAME = re.compile(rb"\s*\w+(?:\([^)]*\)(?:.*(?<!#)#(?!#)|=?\s*<)|[\s=]+<.*[A-Z#(]).*")
_FIRST_NAME = re.compile(rb'[^"<]*["<]([^">\0]{1,300})[">]')


class Includes(NamedTuple):
    """The header names in one file, with their quotes or angle brackets."""

    included: frozenset[str]
    tested: frozenset[str]  # by __has_include, by a macro that may wrap it, or by #embed
    defined: frozenset[str]  # the whole value of a macro, which `#include MACRO` may use
    computes_include: bool  # it has `#include MACRO`
    computes_test: bool  # it has `__has_include(MACRO)`
    builds_names: bool  # one of its macros may put a header's name together


def scan_includes(source: bytes) -> Includes:
    """Return the header names in `source`, grouped by how each is used."""
    included, tested, defined = set[bytes](), set[bytes](), set[bytes]()
    computes_include = computes_test = builds_names = False
    for directive, line in _directives(source):
        if b"__has_include" in line:
            tested.update(_WRAPPED.findall(line))
            computes_test |= bool(_COMPUTED_TEST.search(line))
        if directive == b"define":
            builds_names |= bool(_BUILDS_NAME.match(line))
            if match := _DEFINED.fullmatch(line):
                defined.add(match[1])
        elif directive.endswith(b"if"):
            tested.update(_TESTED.findall(line))
        elif match := INCLUDED.match(line):
            (tested if directive == b"embed" else included).add(match[1])
        else:
            computes_include |= bool(re.fullmatch(rb"\s+\w+\s*(\(.*\))?\s*(//.*)?", line))
    names = (frozenset(map(os.fsdecode, tokens)) for tokens in (included, tested, defined))
    return Includes._make((*names, computes_include, computes_test, builds_names))


def scan_flags(flags: Iterable[str]) -> Includes:
    """Return the header names in the macros that `flags` define."""
    macros = (flag.removeprefix("-D").replace('\\"', '"') for flag in flags if "=" in flag)
    return scan_includes(os.fsencode("".join(f"#define {macro}\n" for macro in macros)))


def quoted_names(source: bytes) -> set[str]:
    """Return the first name in quotes or brackets of each #include and #define, however used."""
    joined = source.replace(b"\\\n", b"").splitlines()
    live = b"\n".join(line for line in joined if line.lstrip().startswith(b"#"))
    lines = (line for name, line in _directives(live) if name in (b"include", b"define"))
    return {os.fsdecode(match[1]) for match in map(_FIRST_NAME.match, lines) if match}


def _directives(source: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each directive's name and the rest of its line, joined and without /* comments */."""
    for name, rest in _DIRECTIVE.findall(source):
        yield name, _COMMENT.sub(b"", rest) if b"\\" in rest or b"/*" in rest else rest
