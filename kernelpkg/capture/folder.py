"""One tool's cache while a command runs."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from kernelpkg.adapters.tools import Tool
from kernelpkg.files import unique_name, writing_to
from kernelpkg.sources.hashing import Stamp, hash_source, stamp_of


class Folder:
    """Seed it, `watch` it, run the command, and then ask what was `added` and what was `read`."""

    def __init__(self, tool: Tool, path: Path) -> None:
        self.tool = tool
        self.path = path
        self._before: dict[str, Stamp] = {}
        self._results: dict[str, str | None] = {}
        self._since = 0

    def seed(self, files: Mapping[str, Path]) -> list[str]:
        """Copy in the entries that are not here, each by one rename, and return their names."""
        entries: dict[str, dict[str, Path]] = {}
        for name, source in files.items():
            entries.setdefault(self.tool.entry_of(name), {})[name] = source
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            draft = self.path / f".{unique_name()}"
            try:
                return [entry for entry, own in entries.items() if self._add(entry, own, draft)]
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def watch(self, since_ns: int = 0) -> None:
        """From now on, or, for a folder that was learnt of afterwards, from an earlier time."""
        self._since = since_ns
        if not since_ns:
            self._before = {name: stamp_of(status) for name, status in self.scan()}
        if self.tool.is_tuning:  # a tuner may write its file back though it measured nothing
            self._results = {name: hash_source(f"{self.path}/{name}") for name in self._before}

    def forget_reads(self, entries: list[str]) -> bool:
        """Age these entries' access times, which any read then renews. False if none would."""
        wanted = set(entries)
        paths = [self.path / name for name, _ in self.scan() if self.tool.entry_of(name) in wanted]
        try:
            if paths:
                _age(paths[0])
                paths[0].read_bytes()
                if not paths[0].stat().st_atime_ns:
                    return False
            for path in paths:
                _age(path)
        except OSError:
            return False
        return True

    def read(self) -> set[str]:
        """The entries that have been read since `forget_reads`."""
        return {self.tool.entry_of(name) for name, status in self.scan() if status.st_atime_ns}

    def added(self) -> list[str]:
        """The files that are new or rewritten."""
        return sorted(
            name
            for name, status in self.scan()
            if status.st_ctime_ns >= self._since
            and self._before.get(name) != stamp_of(status)
            and not (name in self._results and self._results[name] == self._hash(name))
        )

    def scan(self) -> Iterator[tuple[str, os.stat_result]]:
        top = str(self.path)
        for folder, _, names in os.walk(top):
            for path in (f"{folder}/{name}" for name in names):
                name = path[len(top) + 1 :]
                if self.tool.holds(name) or self.tool.shows_work(name):
                    with suppress(OSError):
                        yield name, os.stat(path)

    def _hash(self, name: str) -> str | None:
        return hash_source(f"{self.path}/{name}")

    def _add(self, entry: str, files: Mapping[str, Path], draft: Path) -> bool:
        target = self.path / entry
        if target.is_dir():
            with suppress(OSError):
                target.rmdir()  # Triton makes an entry's folder just to look in it
        if os.path.lexists(target):
            return False
        for name, source in files.items():
            copy(self.tool, source, draft / name, str(self.path / name))
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            (draft / entry).rename(target)
        except OSError:
            if not target.exists():  # or else another run has just seeded it
                raise
        return True


def copy(tool: Tool, source: Path, target: Path, final: str) -> None:
    """Copy a file that will be read at the path `final`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if re.fullmatch(tool.relocated, final):
        target.write_bytes(tool.relocate(source.read_bytes(), final))
    else:
        shutil.copyfile(source, target)  # not a link: a tool that edits it must not edit a bundle


def _age(path: Path) -> None:
    os.utime(path, ns=(0, path.stat().st_mtime_ns))
