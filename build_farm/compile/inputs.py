"""Record a bundle's inputs: the files that a compiler read, and those it looked for in vain."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping

from build_farm.compile.task_dir import TaskDir, ref_of
from kernelpkg.model import refs
from kernelpkg.model.identity import Absent, Inputs
from kernelpkg.sources.hashing import Stamp, hash_source

UNREADABLE = "0" * 64  # a hash that matches no file: this one vanished or changed mid-build


class InputRecorder:
    """Collects a task's inputs. Paths are as a compiler sees them in the task's folder."""

    def __init__(self, task_dir: TaskDir) -> None:
        self.task_dir = task_dir
        self._files: dict[str, str] = {}
        self._missed: defaultdict[str, set[str]] = defaultdict(set)

    @property
    def inputs(self) -> Inputs:
        return Inputs(dict(sorted(self._files.items())), _grouped(self._missed))

    def read(self, path: str, stamp: Stamp | None = None) -> None:
        """Record a file. If it is no longer the one with `stamp`, its hash will match nothing."""
        if ref := self.ref(path):
            digest = hash_source(self.task_dir.locate(path), stamp) or UNREADABLE
            self._files[ref] = digest if self._files.get(ref, digest) == digest else UNREADABLE

    def missed(self, folder: str, name: str) -> None:
        if ref := self.ref(f"{folder}/-"):
            self._missed[name].add(refs.parent(ref))

    def probe(self, folder: str, name: str) -> bool:
        """Record a file, or else its absence. Return True if it exists."""
        if exists := os.path.isfile(self.task_dir.locate(path := os.path.join(folder, name))):
            self.read(path)
        else:
            self.missed(folder, name)
        return exists

    def ref(self, path: str) -> str | None:
        """Return the ref of `path`, or None if it belongs to the toolchain or the task."""
        if path.startswith("/"):
            return refs.tidy(path)
        ref = ref_of(path)
        return ref if ref and refs.split(ref)[0] in self.task_dir.roots else None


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


def _grouped(missed: Mapping[str, set[str]]) -> tuple[Absent, ...]:
    groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for name in sorted(missed):
        groups[tuple(sorted(missed[name]))].append(name)
    return tuple(Absent(folders, tuple(names)) for folders, names in sorted(groups.items()))
