"""List every header that NVRTC could read, under any condition.

NVRTC does not say what it read, and runs where there is no C compiler to build the observer.
"""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from build_farm.compile.failure import Failure, StepError
from build_farm.compile.inputs import InputRecorder
from build_farm.compile.task_dir import TaskDir, ref_of
from build_farm.compile.tree import includes_of
from kernelpkg.sources.hashing import Stamp
from kernelpkg.sources.includes import Includes

_HEADERS = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".cu", ".inc", ".inl", ".def", ".ipp", ".tpp")


class Lookup(NamedTuple):
    """One search for a header. A quoted name is first tried in `beside`, the includer's folder."""

    name: str
    beside: str | None = None


class HeaderSearch(InputRecorder):
    """Repeats the searches that NVRTC may make in `folders`, and records what they find."""

    def __init__(self, task_dir: TaskDir, folders: Sequence[str]) -> None:
        super().__init__(task_dir)
        self._folders = folders
        self.paths: set[str] = set()  # every file that was found, including the toolchain's

    def read(self, path: str, stamp: Stamp | None = None) -> None:
        self.paths.add(path)
        super().read(path, stamp)

    def look_for(self, lookup: Lookup) -> str | None:
        """Return the file that `lookup` finds, and record the module's folders that lack it."""
        name, folders = lookup.name, self._folders
        if name.startswith("/"):
            folders, name = [os.path.dirname(name)], os.path.basename(name)
        elif lookup.beside is not None:
            folders = [lookup.beside, *folders]
        return next((os.path.join(f, name) for f in folders if self.probe(f, name)), None)

    def follow(self, first: Iterable[str], flags: Includes) -> None:
        """Record all that `first` may include or test. `#include MACRO` may mean any header."""
        task_dir = self.task_dir
        files: dict[tuple[str, str], str] = {}
        asked: set[Lookup] = set()
        tokens, computing = set(flags.defined), set[str]()
        pending = list(first)
        while pending:
            path = pending.pop()
            self.read(path)
            folder, name = os.path.split(task_dir.locate(path))
            lookups: set[Lookup] = set()
            if files.setdefault((os.path.realpath(folder), name), path) == path:
                includes = includes_of(task_dir.locate(path))
                lookups = {_lookup_for(token, path) for token in includes.included}
                if self.ref(path):
                    tokens |= includes.defined
                    if includes.computes_include and path not in computing:
                        computing.add(path)
                        tokens |= self._headers_under([os.path.dirname(path), *self._folders])
            if not pending:
                lookups |= {_lookup_for(token, file) for token in tokens for file in computing}
            pending += filter(None, map(self.look_for, sorted(lookups - asked, key=str)))
            asked |= lookups
        self._look_for_tested(files.values(), flags)

    def _look_for_tested(self, files: Iterable[str], flags: Includes) -> None:
        """Look up all that `__has_include` may test. Raise if a macro may make up the name."""
        includes = {path: includes_of(self.task_dir.locate(path)) for path in files}
        lookups = {_lookup_for(t, path) for path, m in includes.items() for t in m.tested}
        own = {path: found for path, found in includes.items() if self.ref(path)}
        if includers := [path for path, found in own.items() if found.computes_test]:
            if any(found.builds_names for found in (flags, *own.values())):
                summary = f"{includers[0]} may test __has_include of a name that a macro builds"
                raise StepError(Failure("unobserved", summary))
            tokens = flags.defined.union(*(found.defined for found in own.values()))
            lookups.update(_lookup_for(token, path) for token in tokens for path in own)
        for lookup in lookups:
            self.look_for(lookup)

    def _headers_under(self, folders: list[str]) -> set[str]:
        tops = [Path(self.task_dir.locate(folder)) for folder in folders if ref_of(folder)]
        paths = (path.relative_to(top) for top in tops for path in top.rglob("*"))
        return {f'"{path}"' for path in paths if path.suffix in _HEADERS}


def _lookup_for(token: str, includer: str) -> Lookup:
    if token.startswith("<"):
        return Lookup(token[1:-1])
    return Lookup(token.strip('"'), os.path.dirname(includer))
