"""Edit the line markers of g++'s preprocessed text, and nothing else in it. No I/O."""

import re
from collections.abc import Iterator

_MARKER = re.compile(rb'\n# \d+ "(?!<)')  # but not <built-in> or <command-line>
# The tokens that hold a quote, and those that may come right before one.
_TOKEN = re.compile(
    rb"""(?:u8|[uUL])?R"(?P<delimiter>[^\s()\\]{0,16})\(.*?\)(?P=delimiter)"\w*"""
    rb"""|"(?:[^"\\\n]|\\.)*"\w*|'(?:[^'\\\n]|\\.)*'\w*"""
    rb"""|\.?\d(?:[eEpP][+-]|'\w|[\w.])*|[\w$\x80-\xff]+""",
    re.S,
)


def with_files_under(root: str, text: bytes) -> bytes:
    """Return `text` with `root` put before the file name of each line marker."""
    text, replacement = b"\n" + text, rb"\g<0>" + root.encode()
    parts, done = list[bytes](), 0
    for start, end in _raw_strings(text):
        parts += _MARKER.sub(replacement, text[done:start]), text[start:end]
        done = end
    return b"".join([*parts, _MARKER.sub(replacement, text[done:])])[1:]


def _raw_strings(text: bytes) -> Iterator[tuple[int, int]]:
    """Yield the span of each raw string, the only token that can hold a line like a marker.

    Only the lines that have `R"` are split into tokens, from their start, where no string is open.
    """
    done = 0
    while (candidate := text.find(b'R"', done)) >= 0:
        for token in _TOKEN.finditer(text, max(done, text.rfind(b"\n", done, candidate))):
            if token["delimiter"] is not None:
                yield token.span()
            if (done := token.end()) > candidate:
                break
