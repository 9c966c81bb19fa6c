"""Turn what a task's tools opened into inputs: all of it but the toolchain and the task's own."""

import os
import re
from collections.abc import Iterable, Iterator

from build_farm.compile.failure import Failure, StepError
from build_farm.compile.inputs import InputRecorder
from build_farm.compile.task_dir import FAKE_ROOT, TaskDir, ref_of
from kernelpkg.model import refs
from kernelpkg.model.flags import named_paths
from kernelpkg.model.identity import Inputs

_NOT_FILES = re.compile(r"/(?:proc/(?!.*/(?:cwd|root)/)|sys/|dev/(?!shm/)|etc/ld\.so\.conf)")
_LINKERS_FOLDER = re.compile(r"(/usr(/local)?(/[\w-]+-linux-\w+)?)?/lib(64)?(/[\w-]+-linux-\w+)?")
# What g++ links into everything. The bundle's requirements stand for these.
_RUNTIME = re.compile(r"(lib(c|m|mvec|gcc|stdc\+\+|cudart|cudadevrt)(_\w+)?|crt\w+|ld-.*?)\..*")


class Observed(InputRecorder):
    """The inputs of one task. A system file counts if `flags` name it or its folder."""

    def __init__(self, task_dir: TaskDir, flags: Iterable[str] = ()) -> None:
        super().__init__(task_dir)
        toolchain = task_dir.toolchain
        libraries = toolchain.cxx.library_dirs if toolchain.cxx else ()
        toolkit = (*toolchain.headers.values(), *toolchain.library_dirs, *toolchain.program_dirs)
        self._toolkit = _prefixes(map(os.path.realpath, toolkit))
        sysroot = [toolchain.cxx.sysroot] if toolchain.cxx and toolchain.cxx.sysroot else []
        self._sysroot = _prefixes(sysroot)
        self._headers = _prefixes(map(os.path.normpath, toolchain.system_dirs))
        self._libraries = set(libraries)
        self._named = {os.path.normpath(path) for path in named_paths(flags) if path[0] == "/"}
        self._named_search: tuple[str, ...] = ()
        self._real: dict[str, str] = {}

    def collect(self, left_out: Iterable[str] = ()) -> Inputs:
        """Return the task's inputs. `left_out` are search folders that g++ was not given."""
        task_dir = self.task_dir
        search = map(os.path.normpath, task_dir.searched | task_dir.unsearched)
        self._named_search = _prefixes(self._named.intersection(search))
        found = [item for item in task_dir.opened if item.stamp]
        folders = {*task_dir.searched, *(os.path.dirname(item.path) for item in found)}
        for _, path, stamp in task_dir.opened:
            if stamp:
                self.read(path, stamp)
            elif self.ref(path):
                self.missed(*next(_splits(path, folders), os.path.split(path)))
        self._try_unsearched({*left_out, *task_dir.unsearched} - task_dir.searched)
        return self.inputs

    def ref(self, path: str) -> str | None:
        if not path.startswith("/"):
            if path.startswith("../") and os.path.exists(real := self.task_dir.locate(path)):
                return os.path.realpath(real)
            return super().ref(path)
        return None if self._is_toolchains(os.path.normpath(path)) else refs.tidy(path)

    def _is_toolchains(self, path: str) -> bool:
        folder, name = os.path.split(path)
        if folder not in self._real:
            self._real[folder] = os.path.realpath(folder)
        real = self._real[folder]
        if f"{real}/".startswith(self._toolkit) or _NOT_FILES.match(path):
            return True
        if path.startswith(FAKE_ROOT) and not os.path.exists(path):
            return True  # a compiler that warns tries to quote the source
        is_named = (
            path in self._named or folder in self._named or path.startswith(self._named_search)
        )
        if is_named and not _RUNTIME.fullmatch(name):
            return False
        is_linkers = real in self._libraries or _LINKERS_FOLDER.fullmatch(folder)
        return (
            bool(is_linkers)
            or path.startswith(self._headers)
            or f"{real}/".startswith(self._sysroot)
        )

    def _try_unsearched(self, folders: set[str]) -> None:
        """Record, in each of `folders`, every name that g++ looked up.

        g++ never searches a folder that is missing, or is the same as another. That may change.
        """
        task_dir = self.task_dir
        folders = {
            folder
            for folder in folders
            if self.ref(f"{folder}/-")
            and not f"{os.path.realpath(task_dir.locate(folder))}/".startswith(self._toolkit)
            and (folder[0] != "/" or os.path.normpath(folder) in self._named)
        }
        paths = (item.path for item in task_dir.opened) if folders else ()
        for name in {name for path in paths for _, name in _splits(path, task_dir.searched)}:
            for folder in folders:
                self.probe(folder, name)


def require_seen(task_dir: TaskDir, *tools: str) -> None:
    """Raise unless each of `tools` reported. Otherwise, what it read is unknown."""
    if unseen := set(tools) - {item.tool for item in task_dir.opened}:
        raise StepError(Failure("unobserved", f"{', '.join(sorted(unseen))} reported no file"))


def ask_for_sources(task_dir: TaskDir, failed: bool) -> None:
    """Raise if a tool looked in the module's folders, in a task that was not given them.

    g++ looks there for the toolkit's headers too, which matters only if it failed.
    """
    for tool, path, _ in () if task_dir.roots else task_dir.opened:
        if (failed or tool != "cc1plus") and ref_of(path):
            raise StepError(Failure("sources", f"{tool} looked for {path}"))


def _prefixes(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{folder}/" for folder in folders)


def _splits(path: str, folders: set[str]) -> Iterator[tuple[str, str]]:
    """Yield `path` as each of `folders` that holds it, and the rest. The deepest comes first."""
    end = len(path)
    while (end := path.rfind("/", 0, end)) > 0:
        if path[:end] in folders:
            yield path[:end], path[end + 1 :]
