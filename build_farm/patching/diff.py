"""Parse unified diffs, and apply them hunk by hunk. No I/O."""

import codecs
import os
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kernelpkg.errors import InputError

HunkState = Literal["applied", "already in the source", "conflicts"]

_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+(\d{1,9})(?:,(\d{1,9}))? @@")
_UNSUPPORTED = (b"GIT binary patch", b"Binary files ", b"rename from ", b"copy from ")
_SIDES: dict[bytes, HunkState] = {b"-": "applied", b"+": "already in the source"}
_REMAKE = "make it with `git diff --no-renames` or `diff -u`, from text files"


class Hunk(NamedTuple):
    """Each of `lines` is a space, - or +, followed by the text and its line ending."""

    start: int  # counted from 0, in the file before the patch
    lines: tuple[bytes, ...]

    def side(self, mark: bytes) -> list[bytes]:
        return [line[1:] for line in self.lines if line[:1] in (b" ", mark)]


class FileDiff(NamedTuple):
    path: str
    old_path: str  # plain `diff` names two files, and either may be the one that is meant
    creates: bool
    deletes: bool
    hunks: tuple[Hunk, ...]


class Placement(NamedTuple):
    state: HunkState
    line: int


def parse_diff(data: bytes) -> list[FileDiff]:
    """Return the diff of each file. Ignore the text around them, such as a commit message."""
    lines = _lines(data.removeprefix(codecs.BOM_UTF8))
    diffs: list[FileDiff] = []
    at = 0
    while at < len(lines):
        in_git_header = any(line.startswith(b"diff ") for line in lines[max(at - 4, 0) : at])
        if in_git_header and lines[at].startswith(_UNSUPPORTED):
            raise InputError(f"line {at + 1} renames a file or changes a binary one", _REMAKE)
        if not _starts_file(lines, at):
            if diffs and _HUNK.match(lines[at]):
                raise InputError(f"the hunk before line {at + 1} has the wrong length", _REMAKE)
            at += 1
            continue
        names = lines[at : at + 2]
        at += 2
        hunks = []
        while at < len(lines) and _HUNK.match(lines[at]):
            hunk, at = _read_hunk(lines, at)
            hunks.append(hunk)
        stray = lines[at] if at < len(lines) and not _starts_file(lines, at) else b""
        if stray.startswith((b"+", b"-")) and stray.strip() != b"--":  # `--` ends a git mail
            raise InputError(f"the hunk before line {at + 1} has the wrong length", _REMAKE)
        old, new = (
            _path(name, is_empty=not any(hunk.side(mark) for hunk in hunks))
            for name, mark in zip(names, (b"-", b"+"), strict=True)
        )
        paths = new or old or "", old or new or ""
        diffs.append(FileDiff(*paths, old is None, new is None, tuple(hunks)))
    if not diffs:
        raise InputError("it holds no unified diff", _REMAKE)
    return diffs


def apply_diff(diff: FileDiff, content: bytes | None) -> tuple[bytes | None, list[Placement]]:
    """Return the new content (None for no file), and each hunk's state and line.

    A hunk may have moved, but all of its context must match: there is no fuzz.
    """
    if diff.creates or diff.deletes:
        before, after = (
            None if absent else b"".join(line for hunk in diff.hunks for line in hunk.side(mark))
            for absent, mark in ((diff.creates, b"-"), (diff.deletes, b"+"))
        )
        if _same(content, after):
            return content, [Placement("already in the source", 1)]
        return after, [Placement("applied" if _same(content, before) else "conflicts", 1)]
    if content is None:
        return None, [Placement("conflicts", hunk.start + 1) for hunk in diff.hunks]

    lines = _lines(content)
    placements = []
    shift = floor = 0
    for hunk in diff.hunks:
        state, at = _place(hunk, lines, hunk.start + shift, floor)
        placements.append(Placement(state, at + 1))
        if state != "conflicts":
            old, new = len(hunk.side(b"-")), len(hunk.side(b"+"))
            if state == "applied":
                lines[at : at + old] = _rewrite(hunk, lines[at : at + old], _ending(content))
            shift, floor = at + new - old - hunk.start, at + new - _context(hunk.lines[::-1])
    return b"".join(lines), placements


def _place(hunk: Hunk, lines: list[bytes], expected: int, floor: int) -> tuple[HunkState, int]:
    """Find the hunk's old or new text nearest to line `expected`. Return its state and line."""
    bare = list(map(_bare, lines))
    # With less context on one side than on the other, the hunk was made at that end of its file.
    leading, trailing = _context(hunk.lines), _context(hunk.lines[::-1])
    found: list[tuple[int, int, HunkState]] = []
    for mark, state in _SIDES.items():
        wanted = list(map(_bare, hunk.side(mark)))
        last = len(lines) - len(wanted)
        starts: Sequence[int] = range(floor, last + 1)
        if mark == b"+" and not wanted:
            starts = ()  # empty text would match anywhere
        elif trailing < leading:
            starts = starts[-1:]
        elif leading < trailing and hunk.start == 0:
            starts = starts[:1] if floor == 0 else ()
        found += [
            (at, len(wanted), state) for at in starts if bare[at : at + len(wanted)] == wanted
        ]
    if not found:
        return "conflicts", max(expected, 0)
    at, length, state = min(found, key=lambda match: (abs(match[0] - expected), -match[1]))
    elsewhere = (
        s for s, size, other in found if other == "applied" and not s - length < at < s + size
    )
    if state != "applied" and at != expected and next(elsewhere, None) is not None:
        return "conflicts", at  # the new text may be in a copy of the code that needs it
    return state, at


def _rewrite(hunk: Hunk, old: list[bytes], ending: bytes) -> Iterator[bytes]:
    """Yield the patched lines. Context stays as in the file, and new lines get its line ending."""
    remaining = iter(old)
    for line in hunk.lines:
        if line.startswith(b"+"):
            yield _bare(line[1:]) + (ending if line.endswith(b"\n") else b"")
        elif (kept := next(remaining)) and line.startswith(b" "):
            yield kept if kept.endswith(b"\n") or not line.endswith(b"\n") else kept + ending


def _read_hunk(lines: list[bytes], at: int) -> tuple[Hunk, int]:
    header = _HUNK.match(lines[at])
    assert header
    old, new = int(header[2] or 1), int(header[4] or 1)
    start = int(header[1]) - bool(old)
    first = at = at + 1
    body: list[bytes] = []
    while old > 0 or new > 0 or (at < len(lines) and lines[at].startswith(b"\\")):
        line = lines[at] if at < len(lines) else b"?"
        if line.startswith(b"\\") and body:  # "\ No newline at end of file"
            body[-1] = _bare(body[-1])
        else:
            line = line if _bare(line) else b" " + line  # an editor stripped the space
            old, new = old - (line[:1] != b"+"), new - (line[:1] != b"-")
            if line[:1] not in b" +-" or min(old, new) < 0:
                raise InputError(f"the hunk at line {first} has the wrong length", _REMAKE)
            body.append(line if line.endswith(b"\n") else line + b"\n")
        at += 1
    return Hunk(max(start, 0), tuple(body)), at


def _starts_file(lines: list[bytes], at: int) -> bool:
    return [line[:4] for line in lines[at : at + 3]] == [b"--- ", b"+++ ", b"@@ -"]


def _path(line: bytes, is_empty: bool) -> str | None:
    name, _, time = _bare(line)[4:].partition(b"\t")
    if name.startswith(b'"'):  # git quotes a name as C would
        name = name[1:-1].decode("unicode_escape", "replace").encode("latin-1", "replace")
    is_at_epoch = time.startswith((b"1970-01-01", b"1969-12-31"))
    return None if name == b"/dev/null" or (is_empty and is_at_epoch) else os.fsdecode(name)


def _context(lines: Sequence[bytes]) -> int:
    return next((n for n, line in enumerate(lines) if not line.startswith(b" ")), len(lines))


def _lines(data: bytes) -> list[bytes]:
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


def _bare(line: bytes) -> bytes:
    return line.rstrip(b"\r\n")


def _ending(content: bytes) -> bytes:
    return b"\r\n" if content.partition(b"\n")[0].endswith(b"\r") else b"\n"


def _same(one: bytes | None, other: bytes | None) -> bool:
    if one is None or other is None:
        return one is other
    return list(map(_bare, _lines(one))) == list(map(_bare, _lines(other)))
