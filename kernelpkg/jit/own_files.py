"""Turn a manifest's paths into refs, and copy those of its files that no installed package holds.

The copy is the module's own root. It has the same layout on every machine: a folder for each of
the tool's workspace folders, and `outside/` for files from anywhere else.
"""

import functools
import itertools
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.host.facts import package_folder
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.model import codec, refs
from kernelpkg.model.flags import tokenize
from kernelpkg.model.limits import MIB
from kernelpkg.model.manifest import Manifest
from kernelpkg.sources.hashing import hash_source, stamp_of
from kernelpkg.sources.includes import quoted_names, scan_flags, scan_includes
from kernelpkg.sources.local import Sources, bind

_SOURCE = re.compile(r"[^.]+|.*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|inc|inl|ipp|tcc|def)")
_ABSOLUTE_INCLUDE = re.compile(rb'^([ \t]*#[ \t]*include[ \t]*)"(/[^"\n\0]+)"', re.M)
_INDIRECT = re.compile(rb"include(?:[ \t]+\w|\w*\s*\()")  # `#include MACRO`, or `__has_include(`
_MOST_ENTRIES = 20_000
_MOST_BYTES = 256 * MIB
_REWRITE_SECONDS = 1.0


class Workspace(NamedTuple):
    """Where a tool keeps its files. All paths are real paths."""

    copies: Path  # where kernelpkg may put the copies
    folders: Mapping[str, str]  # those that all of its modules share, by their names in a copy
    packaged: Mapping[str, str]  # the ref of each folder of its package
    shared_headers: str = ""  # the subfolder of a shared folder that any module may include from


def bind_copy(manifest: Manifest, workspace: Workspace) -> Sources:
    """Return the sources of a manifest that has absolute paths, with a key that has none."""
    options = tokenize(flags := manifest.flags + manifest.cxx_flags)
    forced = [o.value for o in options if o.name == "-include" and os.path.isabs(o.words[-1])]
    files = _OwnFiles(workspace)
    named = (*manifest.sources, *forced, *manifest.embedded_cubins.values())
    files.add(named, manifest.include_dirs + manifest.system_include_dirs, flags)
    manifest = manifest.rewrite(files.ref, files.contract)
    in_order = tuple(sorted(manifest.sources))  # some generators glob, in no fixed order
    return bind(manifest._replace(sources=in_order), files.copy())


class _File(NamedTuple):
    path: str
    beside: str  # where a compiler first looks for its headers; a symbolic link's own folder


class _OwnFiles:
    """The files of one module. Call `add` first, then `ref`, `contract` and `copy`."""

    def __init__(self, workspace: Workspace) -> None:
        self._copies, self._workspace, packaged, self._shared_headers = workspace
        self._known = {**packaged, **{folder: name for name, folder in self._workspace.items()}}
        self._files: dict[str, bytes] = {}
        self._searched: list[str] = []  # the module's own folders of `_search_path`
        self._search_path: list[str] = []
        self._size = 0

    def add(self, sources: Iterable[str], searched: Iterable[str], flags: Iterable[str]) -> None:
        self._search_path = list(map(os.path.realpath, searched))
        self._searched = list(filter(self._is_own, self._search_path))
        named = (_File(*map(os.path.realpath, (path, os.path.dirname(path)))) for path in sources)
        files = [file for file in named if self._is_own(file.path)]
        beside = {p for p in (os.path.dirname(file.path) for file in files) if self._known_ref(p)}
        whole: list[str] = []
        for folder in dict.fromkeys((*self._searched, *beside)):
            if folder not in self._workspace.values():
                whole += _sources_in(folder)
            elif folder in self._searched and self._shared_headers:
                whole += _sources_in(f"{folder}/{self._shared_headers}")
        files += (_File(path, os.path.dirname(path)) for path in whole)
        seen: set[_File] = set()
        while files:
            if (file := files.pop()) not in seen:
                seen.add(file)
                files += self._found_by(file, quoted_names(self._read(file.path)))
            if not files:
                files += self._found_indirectly(seen, flags) - seen

    def ref(self, path: str) -> str:
        return self._ref(os.path.realpath(path))

    def contract(self, flag: str) -> str:
        """Return `flag` with each of the module's paths replaced by its ref."""
        if flag.startswith("/") and os.path.realpath(flag) in self._files:
            return f"${{.}}/{self.ref(flag)}"
        if flag.startswith("-L/") and not self._is_own(os.path.realpath(flag[2:])):
            return f"-L{self.ref(flag[2:])}"
        for name, folder in self._workspace.items():
            flag = flag.replace(f"{folder}/", f"${{.}}/{name}/")
        return flag

    def copy(self) -> dict[str, str]:
        """Copy the module's own files, and return the roots to bind its manifest to.

        The copy is named by its content, so it never changes. A module with no files of its own
        gets an empty folder, so that it has the same roots as its recording.
        """
        contents = {self._ref(file): self._relocated(file) for file in self._files}
        digests = {ref: codec.sha256(data) for ref, data in contents.items()}
        root = self._copies / codec.digest_of(digests)[:32]
        with writing_to(self._copies):
            for folder in (".", *map(self._ref, self._searched)):
                (root / folder).mkdir(parents=True, exist_ok=True)
            for ref, data in contents.items():
                if hash_source(str(root / ref)) != digests[ref]:
                    write_atomically(root / ref, data)
        return {refs.OWN: str(root)}

    def _relocated(self, file: str) -> bytes:
        """Return a file's content, with no install path in its #include lines.

        SGLang's sources name its headers by absolute path. Each becomes a path that starts at a
        search folder in the same package, if no other file would be found by it.
        """

        def relative(match: re.Match[bytes]) -> bytes:
            header = os.fsdecode(match[2])
            if self._is_own(header) or os.path.realpath(header) != header:
                return match[0]
            package = refs.split(self._ref(header))[0]
            for start in self._search_path:
                if not self._is_own(start) and refs.split(self._ref(start))[0] == package:
                    name = os.path.relpath(header, start)
                    tried = (f"{at}/{name}" for at in (os.path.dirname(file), *self._search_path))
                    if os.path.realpath(next(filter(os.path.isfile, tried), "")) == header:
                        return b'%s"%s"' % (match[1], os.fsencode(name))
            return match[0]

        return _ABSOLUTE_INCLUDE.sub(relative, self._files[file])

    def _ref(self, path: str) -> str:
        if ref := self._known_ref(path):
            return ref
        folders = {*map(os.path.dirname, self._files), *self._searched}
        parent = os.path.commonpath([f for f in folders if not self._known_ref(f)])
        return refs.join("outside", os.path.relpath(path, parent))

    def _known_ref(self, path: str) -> str | None:
        return _below(path, self._known) or _in_package(path)

    def _is_own(self, path: str) -> bool:
        return not (self._known_ref(path) or "").startswith("${")

    def _read(self, path: str) -> bytes:
        if path not in self._files:
            self._files[path] = _read_whole(path)
            self._size += len(self._files[path])
            if self._size > _MOST_BYTES:
                raise NotCovered(f"its own files exceed the limit of {_MOST_BYTES // MIB} MiB")
        return self._files[path]

    def _found_by(self, file: _File, names: Iterable[str]) -> Iterator[_File]:
        """Yield the module's own files that `file` may find by these names.

        The copy has no symbolic links, so raise if one of them decides what is found.
        """
        folders = (os.path.dirname(file.path), file.beside), *((f, f) for f in self._searched)
        for name, (in_copy, here) in itertools.product(names, folders):
            path, original = os.path.normpath(f"{in_copy}/{name}"), f"{here}/{name}"
            if path != original and _real_file(path) != _real_file(original):
                raise NotCovered(f"a symbolic link decides which {name} {file.path} includes")
            if os.path.isfile(path) and self._is_own(path):
                beside = os.path.dirname(original)
                yield _File(path, beside if path == original else os.path.realpath(beside))

    def _found_indirectly(self, files: Iterable[_File], flags: Iterable[str]) -> set[_File]:
        """Return the files that these test for, or may include by a macro from elsewhere."""

        @functools.cache
        def defined() -> frozenset[str]:
            scans = map(scan_includes, self._files.values())
            return scan_flags(flags).defined.union(*(scan.defined for scan in scans))

        found: set[_File] = set()
        for file in files:
            if _INDIRECT.search(text := self._files[file.path]):
                scan = scan_includes(text)
                computes = scan.computes_include or scan.computes_test
                tokens = scan.tested | defined() if computes else scan.tested
                found.update(self._found_by(file, (token.strip('<>"') for token in tokens)))
        return found


def _real_file(path: str) -> str | None:
    return os.path.realpath(path) if os.path.isfile(path) else None


def _below(path: str, known: Mapping[str, str]) -> str | None:
    holders = [folder for folder in known if f"{path}/".startswith(f"{folder}/")]
    deepest = max(holders, key=len, default=None)
    return deepest and known[deepest] + path[len(deepest) :]


def _in_package(path: str) -> str | None:
    """Return the ref of a file in another installed package, such as NVSHMEM, or None."""
    for site in _sites(tuple(sys.path)):
        name, slash, rest = path.removeprefix(f"{site}/").partition("/")
        if name.isidentifier() and package_folder(name) == f"{site}/{name}":
            return f"${{{name}}}{slash}{rest}"
    return None


@functools.cache
def _sites(search_path: tuple[str, ...]) -> list[str]:
    """Return the folders that pip has installed into. A program's own folder is not one."""
    return [
        folder
        for folder in map(os.path.realpath, search_path)
        if "-packages/" in f"{folder}/"
        or any(n.endswith(".dist-info") for n in list_folder(folder))
    ]


def _sources_in(top: str) -> Iterator[str]:
    entries = 0
    for folder, subfolders, files in os.walk(top, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        if (entries := entries + 1 + len(files)) > _MOST_ENTRIES:
            raise NotCovered(f"its folder {top} has more than {_MOST_ENTRIES:,} files")
        paths = (f"{folder}/{name}" for name in files if _SOURCE.fullmatch(name))
        yield from filter(os.path.isfile, paths)


def _read_whole(path: str) -> bytes:
    """Read a file once it stops changing. Ranks that start together all rewrite such files."""
    deadline = time.monotonic() + _REWRITE_SECONDS
    try:
        while True:
            before = os.stat(path)
            data = read_bounded(path, _MOST_BYTES)
            emptied = not data and time.time() - before.st_mtime < _REWRITE_SECONDS
            settled = not emptied and stamp_of(before) == stamp_of(os.stat(path))
            if settled or time.monotonic() > deadline:
                return data
            time.sleep(0.01)
    except OSError as error:
        raise NotCovered(f"its file {path} cannot be read: {error.strerror}") from None
