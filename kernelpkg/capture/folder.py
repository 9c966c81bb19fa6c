"""One folder of one cache: which files the command wrote there, and which it read."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.sources.hashing import hash_source

# Every seeded file has this modification time, in 1990. So runs that share a folder can tell each
# other's seeding from a compile, with no lock.
SEEDED_NS = 631_152_000 * 10**9


class Folder:
    """Files count as the command's if they were written after `began`, a `time.monotonic_ns()`."""

    def __init__(self, adapter: CacheAdapter, path: Path, began: int) -> None:
        self.adapter = adapter
        self.path = path
        self.seeded: dict[str, list[str]] = {}  # the files of each entry that came from a bundle
        self.unlike_bundle: list[str] = []  # entries that were here already, with other content
        self.shows_reads = False
        self.existed = path.exists()
        self._since = _clock(path) - (time.monotonic_ns() - began)
        self._results: dict[str, str | None] = {}

    def watch(self) -> None:
        """Get ready to tell what is written and read. Call it after seeding."""
        if self.adapter.rewrites:
            old = (name for name, status in self.scan() if not self._is_new(status))
            self._results = {name: hash_source(f"{self.path}/{name}") for name in old}
        if self.seeded and self.adapter.verb == "compiled":
            self.shows_reads = _forget_reads(
                [self.path / n for e in self.seeded.values() for n in e]
            )

    def written(self) -> list[str]:
        """Return the files that are new or have changed."""
        return sorted(
            name
            for name, status in self.scan()
            if self._is_new(status)
            and not (name in self._results and self._results[name] == self._hash(name))
        )

    def has_older_files(self) -> bool:
        """Return True if the cache held anything before the command started."""
        return not all(self._is_new(status) for _, status in self.scan())

    def read(self) -> set[str]:
        """Return the seeded entries that have been read."""
        found = set()
        for entry, names in self.seeded.items():
            with suppress(OSError):
                if any(os.stat(self.path / name).st_atime_ns for name in names):
                    found.add(entry)
        return found

    def scan(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the path and status of each file that the cache holds, or that shows work."""
        for name in walk(self.path):
            if self.adapter.holds(name) or self.adapter.shows_work(name):
                with suppress(OSError):
                    yield name, os.stat(f"{self.path}/{name}")

    def _is_new(self, status: os.stat_result) -> bool:
        return status.st_ctime_ns >= self._since and status.st_mtime_ns != SEEDED_NS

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


def _forget_reads(paths: list[Path]) -> bool:
    """Zero these files' access times. Return False if a read would not renew them."""
    try:
        os.utime(paths[0], ns=(0, SEEDED_NS))
        paths[0].read_bytes()
        if not paths[0].stat().st_atime_ns:
            return False
        for path in paths:
            os.utime(path, ns=(0, SEEDED_NS))
    except OSError:
        return False
    return True
