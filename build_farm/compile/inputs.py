"""Record a bundle's inputs: the files that a compiler read, and those it looked for in vain."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from build_farm.compile.task_dir import TaskDir, ref_of
from kernelpkg.model import refs
from kernelpkg.model.identity import Absent, Inputs
from kernelpkg.sources.hashing import Stamp, hash_source, stamp_of
from kernelpkg.sources.includes import Includes, scan_includes

UNREADABLE = "0" * 64  # a hash that matches no file: this one vanished or changed mid-build


class Lookup(NamedTuple):
    """One search for a header. A quoted name is first tried in `beside`, the includer's folder."""

    name: str
    beside: str | None = None
    resumes: bool = False  # an #include_next, which starts partway through the search folders


def lookup_for(token: str, includer: str, resumes: bool = False) -> Lookup:
    if token.startswith("<"):
        return Lookup(token[1:-1], None, resumes)
    return Lookup(token.strip('"'), os.path.dirname(includer), resumes)


class InputTracker:
    """Repeats a compiler's searches. Paths are as the compiler sees them in the task's folder."""

    def __init__(self, task_dir: TaskDir, search: Sequence[str] = ()) -> None:
        self.task_dir = task_dir
        self._system = tuple(f"{folder}/" for folder in task_dir.toolchain.system_dirs)
        self.search = search
        self._places = [self._place(folder) for folder in search]
        self.paths: set[str] = set()  # every file that was read, including the toolchain's
        self._files: dict[str, str] = {}
        self._missed: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def inputs(self) -> Inputs:
        return Inputs(dict(sorted(self._files.items())), _grouped(self._missed))

    def read(self, path: str) -> None:
        self.paths.add(path)
        if (ref := self._ref(path)) and ref not in self._files:
            self._files[ref] = hash_source(self.task_dir.locate(path)) or UNREADABLE

    def missed(self, path: str) -> None:
        if ref := self._ref(path):
            self._missed[ref.rpartition("/")[2]].add(refs.parent(ref))

    def look_for(self, lookup: Lookup) -> str | None:
        """Return the file that `lookup` finds, and record the module's folders that lack it."""
        name = lookup.name
        places = self._places
        if name.startswith("/"):
            places, name = [self._place(os.path.dirname(name))], os.path.basename(name)
        elif lookup.beside is not None:
            places = [self._place(lookup.beside), *places]
        found = None
        for folder, real, ref in places:
            if os.path.isfile(f"{real}/{name}"):
                self.read(path := os.path.join(folder, name))
                found = found or path
                if not lookup.resumes:
                    break
            elif ref:
                self._missed[name].add(ref)
        return found

    def look_for_tested(self, files: Iterable[str], flags: Includes) -> None:
        """Look up all that `__has_include` may have tested, since no compiler reports that."""
        includes = {path: includes_of(self.task_dir.locate(path)) for path in files}
        lookups = {lookup_for(t, path) for path, m in includes.items() for t in m.tested}
        own = {path: found for path, found in includes.items() if self._ref(path)}
        if includers := [path for path, found in own.items() if found.computes_test]:
            tokens = flags.defined.union(*(found.defined for found in own.values()))
            lookups.update(lookup_for(token, path) for token in tokens for path in includers)
        for lookup in lookups:
            self.look_for(lookup)

    def _place(self, folder: str) -> tuple[str, str, str | None]:
        return folder, self.task_dir.locate(folder), self._ref(folder)

    def _ref(self, path: str) -> str | None:
        """Return the ref of `path`, or None if it belongs to the toolchain."""
        if not path.startswith("/"):
            ref = ref_of(path)
            return ref if ref and refs.split(ref)[0] in self.task_dir.roots else None
        return None if f"{path}/".startswith(self._system) else refs.tidy(path)


def includes_of(path: str) -> Includes:
    try:
        return _includes_of(path, stamp_of(os.stat(path)))
    except OSError:
        return scan_includes(b"")


def merge(many: Iterable[Inputs]) -> Inputs:
    """Combine the inputs of several tasks. A file that two saw differently matches nothing."""
    files: dict[str, str] = {}
    missed: defaultdict[str, set[str]] = defaultdict(set)
    for inputs in many:
        for ref, digest in inputs.files.items():
            files[ref] = digest if files.get(ref, digest) == digest else UNREADABLE
        for absent in inputs.absent:
            for name in absent.names:
                missed[name].update(absent.folders)
    return Inputs(dict(sorted(files.items())), _grouped(missed))


def interned(inputs: Inputs) -> Inputs:
    """Return `inputs` with shared strings, since thousands of units name the same headers."""
    files = {sys.intern(ref): sys.intern(digest) for ref, digest in inputs.files.items()}
    absent = (Absent(*(tuple(map(sys.intern, texts)) for texts in item)) for item in inputs.absent)
    return Inputs(files, tuple(absent))


@functools.lru_cache(maxsize=1 << 15)
def _includes_of(path: str, _stamp: Stamp) -> Includes:
    return scan_includes(Path(path).read_bytes())


def _grouped(missed: Mapping[str, set[str]]) -> tuple[Absent, ...]:
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(missed):
        groups[tuple(sorted(missed[name]))].append(name)
    return tuple(Absent(folders, tuple(names)) for folders, names in sorted(groups.items()))
