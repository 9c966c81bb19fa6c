"""Apply a manifest's patches, in order, to its files in memory."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm.patching.diff import FileDiff, HunkState, apply_diff, parse_diff
from kernelpkg.errors import BuildError, InputError
from kernelpkg.files import read_users_file
from kernelpkg.model import codec, refs
from kernelpkg.model.codec import Json
from kernelpkg.model.identity import Absent, Inputs
from kernelpkg.model.limits import MIB
from kernelpkg.sources.local import Sources

_LARGEST = 64 * MIB


class HunkResult(NamedTuple):
    patch: str
    file: str
    hunk: int
    line: int
    state: HunkState

    def __str__(self) -> str:
        return f"{self.patch}: {self.file}, hunk {self.hunk} at line {self.line}: {self.state}"


class Patched(NamedTuple):
    contents: Mapping[str, bytes | None]  # by real path; None for a deleted file
    inputs: Inputs  # the files that decided the result, as they are before any patch
    hunks: tuple[HunkResult, ...]

    def to_json(self, sources: Sources) -> list[Json]:
        """Return the list for bundle.json. It names a patch by its hash, as the recipe does."""
        return [
            {
                "sha256": sources.digests[patch],
                "hunks": [
                    {"file": h.file, "line": h.line, "state": h.state}
                    for h in self.hunks
                    if h.patch == patch
                ],
            }
            for patch in sources.manifest.patches
        ]


def apply_patches(sources: Sources) -> Patched:
    """Return the patched files. Raise if any hunk conflicts."""
    series = _Series(sources)
    hunks = tuple(hunk for patch in sources.manifest.patches for hunk in series.apply(patch))
    if conflicts := sum(hunk.state == "conflicts" for hunk in hunks):
        raise BuildError(
            f"its patches do not apply: {conflicts} of {len(hunks)} hunks in conflict"
            + "".join(f"\n  {hunk}" for hunk in hunks),
            "rebase the hunks that conflict, or correct their files' paths; "
            "drop those that are already in the source",
        )
    absent = tuple(map(absent_file, sorted(series.absent)))
    return Patched(series.contents, Inputs(series.files, absent), hunks)


def absent_file(ref: str) -> Absent:
    return Absent((refs.parent(ref),), (ref.rpartition("/")[2],))


class _Series:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.contents: dict[str, bytes | None] = {}
        self.files: dict[str, str] = {}
        self.absent: set[str] = set()

    def apply(self, patch: str) -> Iterator[HunkResult]:
        path = Path(self.sources.locate(patch))
        data = read_users_file(path, _LARGEST)
        if codec.sha256(data) != self.sources.digests[patch]:
            raise BuildError(f"{patch} changed during the build", "build again")
        try:
            diffs = parse_diff(data)
            targets = self._find_targets(diffs)
        except InputError as error:
            raise InputError(f"{path}: {error.message}", error.hint) from None
        for diff, ref in zip(diffs, targets, strict=True):
            content, placements = apply_diff(diff, self._read(ref))
            self.contents[os.path.realpath(self.sources.locate(ref))] = content
            for number, placed in enumerate(placements, 1):
                yield HunkResult(patch, ref, number, placed.line, placed.state)

    def _find_targets(self, diffs: list[FileDiff]) -> list[str]:
        """Return the ref that each diff changes, from the first folder that has one of them.

        Try -p1 and -p0. Then strip more of each path, for a patch made further up a repository.
        """
        sides = [refs.tidy(d.path) for d in diffs], [refs.tidy(d.old_path) for d in diffs]
        if bad := [p for p in sides[0] if not _is_relative(p)]:
            raise InputError(f"{bad[0]!r} is not a relative path", "make the patch with `git diff`")
        is_git = all(path.startswith(("a/", "b/")) for path in sides[0])
        near = (1, 0) if is_git else (0, 1)
        bases = _bases(self.sources)
        places = [(b, depth) for depths in (near, range(2, 8)) for b in bases for depth in depths]
        for base, depth in places:
            spellings = filter(None, (_stripped(paths, depth, base) for paths in sides))
            if found := [t for t in spellings if any(map(self._is_there, diffs, t))]:
                # If both `x` and `x.new` exist, patch the one that lacks the change.
                return next((t for t in found if any(map(self._changes, diffs, t))), found[0])
        top = self.sources.locate(refs.join(bases[0], sides[0][0].partition("/")[0]))
        depth = int(is_git or not os.path.isdir(top))
        return _stripped(sides[0], depth, bases[0]) or [refs.join(bases[0], p) for p in sides[0]]

    def _is_there(self, diff: FileDiff, ref: str) -> bool:
        return not diff.creates and self._read(ref) is not None

    def _changes(self, diff: FileDiff, ref: str) -> bool:
        return any(placed.state == "applied" for placed in apply_diff(diff, self._read(ref))[1])

    def _read(self, ref: str) -> bytes | None:
        """Return a file's content after the patches so far, or None if it does not exist."""
        path = self.sources.locate(ref)
        original = read_users_file(Path(path), _LARGEST) if os.path.isfile(path) else None
        if original is None:
            self.absent.add(ref)
        else:
            self.files.setdefault(ref, codec.sha256(original))
        return self.contents.get(os.path.realpath(path), original)


def _is_relative(path: str) -> bool:
    return path.isprintable() and not path.startswith(("/", "${"))


def _stripped(paths: list[str], depth: int, base: str) -> list[str] | None:
    names = ["/".join(path.split("/")[depth:]) for path in paths]
    usable = all(names) and all(map(_is_relative, paths))
    return [refs.join(base, name) for name in names] if usable else None


def _bases(sources: Sources) -> list[str]:
    """Return where paths may start: the module's folder, then each on the way to its files."""
    manifest = sources.manifest
    bases = [refs.OWN] if refs.OWN in sources.roots else []
    named = (*map(refs.parent, manifest.sources), *manifest.include_dirs)
    for ref in (*named, *manifest.system_include_dirs):
        parts = ref.split("/")
        bases += ("/".join(parts[: depth + 1]) for depth in range(len(parts)))
    return list(dict.fromkeys(bases))
