"""Finding the headers that C++ text asks for, before and after preprocessing. No I/O."""

import os
import re
from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple

_TOKEN = rb'<[\w./+ -]+>|"[^"\n\\]+"'
_LINE = re.compile(
    rb"#[ \t]*(if|elif|define|include_next|include|import|embed)\b((?:[^\n\\]+|\\\r?\n?)*)"
)
_COMMENT = re.compile(rb"/\*.*?\*/|\\\r?\n", re.S)
_INCLUDED = re.compile(rb'\s*(<[^>\n]+>|"[^"\n]+")')
_TESTED = re.compile(rb"\(\s*(%s|[\w./+-]+\.[A-Za-z]\w*)\s*\)" % _TOKEN)
_WRAPPED = re.compile(rb"__has_include\w*\s*\(\s*(%s)" % _TOKEN)
_DEFINED = re.compile(rb"\s*\w+[\s=]+(%s|[\w./+-]+\.[A-Za-z]\w*)\s*(?://.*)?" % _TOKEN)
_COMPUTED_TEST = re.compile(rb"__has_include\w*\s*\(\s*\w")

_RAW_STRING = re.compile(rb'R"([^ ()\\\n"]{0,16})\(.*?\)\1"', re.S)
_OUTPUT_LINE = re.compile(
    rb'\n#(?: (\d+) "((?:[^"\\\n]|\\.)*)"([ 1-4]*)|(include_next|include|import) ([<"][^\n]*))'
)


class Lookup(NamedTuple):
    """One search for a header. A quoted name is tried in `beside`, the asking file's folder."""

    name: str
    beside: str | None = None
    resumes: bool = False  # an include_next, which starts part of the way along


class Includes(NamedTuple):
    """What a file may ask for, under any condition. Names keep their quotes or angle brackets."""

    included: frozenset[str]
    tested: frozenset[str]  # by __has_include, a macro that may wrap it, or #embed
    defined: frozenset[str]  # as the whole of a macro, for a computed name to use
    computes_include: bool
    computes_test: bool


class Preprocessed(NamedTuple):
    text: bytes
    files: set[str]
    lookups: set[Lookup]


def lookup_for(token: str, includer: str) -> Lookup:
    if token.startswith("<"):
        return Lookup(token[1:-1])
    return Lookup(token.strip('"'), os.path.dirname(includer))


def scan_includes(source: bytes) -> Includes:
    included, tested, defined = set[bytes](), set[bytes](), set[bytes]()
    computes_include = computes_test = False
    for directive, rest in _LINE.findall(source):
        line = _COMMENT.sub(b"", rest) if b"\\" in rest or b"/*" in rest else rest
        if b"__has_include" in line:
            tested.update(_WRAPPED.findall(line))
            computes_test |= bool(_COMPUTED_TEST.search(line))
        if directive == b"define":
            if match := _DEFINED.fullmatch(line):
                defined.add(match[1])
        elif directive.endswith(b"if"):
            tested.update(_TESTED.findall(line))
        elif match := _INCLUDED.match(line):
            (tested if directive == b"embed" else included).add(match[1])
        else:
            computes_include |= bool(re.fullmatch(rb"\s+\w+\s*(\(.*\))?\s*(//.*)?", line))
    return Includes(
        _texts(included), _texts(tested), _texts(defined), computes_include, computes_test
    )


def _texts(tokens: set[bytes]) -> frozenset[str]:
    return frozenset(map(os.fsdecode, tokens))


def scan_flags(flags: Iterable[str]) -> Includes:
    macros = (flag.removeprefix("-D").replace('\\"', '"') for flag in flags if "=" in flag)
    return scan_includes(os.fsencode("".join(f"#define {macro}\n" for macro in macros)))


def read_output(output: bytes, source: str, prefix: str) -> Preprocessed:
    """Read what `g++ -E -dI` wrote, and make it fit to compile.

    `-dI` echoes each #include that was acted on, with its macros expanded, even where a guard made
    it a no-op. Those lines are dropped, and `prefix` is put before each file's name.
    """
    raw = [edge for match in _RAW_STRING.finditer(output) for edge in match.span()]
    before = os.fsencode(prefix)
    stack = [os.fsencode(source)]
    files = set(stack)
    asked: set[tuple[bytes, bytes, bytes]] = set()

    def visit(match: re.Match[bytes]) -> bytes:
        if raw and bisect(raw, match.start()) % 2:
            return match[0]
        number, name, flags, directive, token = match.groups()
        if directive:
            asked.add((directive, token, stack[-1] if token.startswith(b'"') else b""))
            return b"\n"
        if flags.startswith(b" 1"):
            stack.append(re.sub(rb"\\(.)", rb"\1", name) if b"\\" in name else name)
            files.add(stack[-1])
        elif flags.startswith(b" 2") and len(stack) > 1:
            stack.pop()
        if name.startswith(b"<"):  # <built-in> or <command-line>
            return match[0]
        return b'\n# %s "%s%s"%s' % (number, before, name, flags)

    text = _OUTPUT_LINE.sub(visit, b"\n" + output)[1:]
    lookups = {
        lookup_for(os.fsdecode(name[1]), os.fsdecode(includer))._replace(
            resumes=b"next" in directive
        )
        for directive, token, includer in asked
        if (name := _INCLUDED.match(token))
    }
    return Preprocessed(text, set(map(os.fsdecode, files)), lookups)
