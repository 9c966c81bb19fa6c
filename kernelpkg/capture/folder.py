"""One folder of one cache: which files the command wrote there, and which it read."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.survey import Status, survey
from kernelpkg.sources.hashing import hash_source

# Every seeded file has this modification time, in 1990. So runs that share a folder can tell each
# other's seeding from a compile, with no lock.
SEEDED_NS = 631_152_000 * 10**9

# The status of each file, by folder, as last read. Some caches share a folder.
Surveys = dict[Path, Mapping[str, Status]]


class Folder:
    """Files count as the command's if they were written after `began`, a `time.monotonic_ns()`."""

    def __init__(self, adapter: CacheAdapter, path: Path, began: int, surveys: Surveys) -> None:
        self.adapter = adapter
        self.path = path
        self.seeded: dict[str, list[str]] = {}  # the files of each entry that came from a bundle
        self.added: set[str] = set()  # the entries that were not here until they were seeded
        self.unlike_bundle: list[str] = []  # entries that were here already, with other content
        self.shows_reads = False
        self.existed = path.exists()
        self._since = _clock(path) - (time.monotonic_ns() - began)
        self._surveys = surveys
        self._results: dict[str, str | None] = {}

    def watch(self) -> None:
        """Get ready to tell what is written and read. Call it after seeding."""
        if self.adapter.rewrites:
            old = (name for name, status in survey(self.path).items() if not self._is_new(status))
            self._results = {name: self._hash(name) for name in old if self._counts(name)}
        if self.seeded and self.adapter.verb == "compiled":
            self.shows_reads = _shows_reads(self.path / next(iter(self.seeded.values()))[0])

    def written(self) -> list[str]:
        """Return the files that the command has added or changed."""
        return sorted(
            name
            for name, status in self._at_end().items()
            if self._is_new(status)
            and self._counts(name)
            and not (name in self._results and self._results[name] == self._hash(name))
        )

    def has_older_files(self) -> bool:
        """Return True if the cache held anything before the command started."""
        return any(not self._is_new(s) and self._counts(n) for n, s in self._at_end().items())

    def read(self) -> set[str]:
        """Return the seeded entries that the command has read."""
        touched = {name for name, (_, read_at, _, _) in self._at_end().items() if read_at}
        return {entry for entry, names in self.seeded.items() if not touched.isdisjoint(names)}

    def _at_end(self) -> Mapping[str, Status]:
        if self.path not in self._surveys:
            self._surveys[self.path] = survey(self.path)
        return self._surveys[self.path]

    def _counts(self, name: str) -> bool:
        """Return True for a file that the cache holds, or that shows work."""
        return self.adapter.holds(name) or self.adapter.shows_work(name)

    def _is_new(self, status: Status) -> bool:
        _, _, modified, changed = status
        return modified != SEEDED_NS and changed >= self._since

    def _hash(self, name: str) -> str | None:
        return hash_source(f"{self.path}/{name}")


def walk(top: Path) -> Iterator[str]:
    """Yield the relative path of each file below `top`."""
    start = len(str(top)) + 1
    for folder, _, names in os.walk(top):
        yield from (f"{folder}/{name}"[start:] for name in names)


def _clock(folder: Path) -> int:
    """Return the time on a folder's file system, which a file server keeps by its own clock."""
    try:
        with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
            return os.fstat(file.fileno()).st_ctime_ns
    except OSError:  # a missing folder has no old files, and a read-only one gets no new ones
        return time.time_ns() if folder.exists() else 0


def _shows_reads(seeded: Path) -> bool:
    """Return True if reading a seeded file renews its access time, which seeding zeroes."""
    try:
        os.utime(seeded, ns=(0, SEEDED_NS))
        with open(seeded, "rb") as file:
            file.read(1)
        was_renewed = bool(seeded.stat().st_atime_ns)
        os.utime(seeded, ns=(0, SEEDED_NS))
    except OSError:
        return False
    return was_renewed
