"""Copy every file that a module's compilers could read, to patch it or to send it to a node.

The copy keeps the real layout, symlinks included, below another folder. So `../` in an #include
finds the same file in the copy as in the original.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.files import list_folder
from kernelpkg.model import limits, refs
from kernelpkg.model.flags import named_paths
from kernelpkg.sources.hashing import Stamp, stamp_of
from kernelpkg.sources.includes import Includes, scan_flags, scan_includes
from kernelpkg.sources.local import Sources

_LARGEST_UNNAMED = 16 * limits.MIB  # a larger file is copied only if something names it
_NEVER_INCLUDED = (".py", ".pyc", ".so", ".o", ".whl", ".log", ".md", ".cubin", ".zst")


class Tree(NamedTuple):
    """The paths to copy. Each is absolute, and has no symlink before its last segment."""

    roots: Mapping[str, str]
    folders: frozenset[str]
    links: Mapping[str, str]
    files: frozenset[str]

    def create_copy(self, top: Path, content_of: Callable[[str], str]) -> dict[str, str]:
        """Create the tree below `top`, each file a symlink to its content. Return its roots."""
        for folder in sorted(self.folders):
            os.makedirs(f"{top}{folder}", exist_ok=True)
        for link, target in self.links.items():
            os.symlink(f"{top}{target}", f"{top}{link}")
        for file in self.files:
            os.symlink(content_of(file), f"{top}{file}")
        return {name: f"{top}{root}" for name, root in self.roots.items()}

    def without(self, other: "Tree") -> "Tree":
        links = {link: target for link, target in self.links.items() if link not in other.links}
        return Tree(self.roots, self.folders - other.folders, links, self.files - other.files)


EMPTY = Tree({}, frozenset(), {}, frozenset())


class Collector:
    """Collects one tree for any number of modules, and reads each file only once.

    `skipped` is the cache, which may lie within a root. `patched` overrides files by real path.
    """

    def __init__(
        self,
        skipped: Path | None = None,
        patched: Mapping[str, bytes | None] = MappingProxyType({}),
    ) -> None:
        self._folders = {"/"}
        self._links: dict[str, str] = {}
        self._files: set[str] = set()
        self._patched = patched
        self._walked = {os.path.realpath(skipped)} if skipped else set()
        self._resolved: dict[str, str | None] = {"": "/", "/": "/"}
        self._unread: list[tuple[str, str]] = []
        self._names: set[str] = set()

    def tree(self, roots: Mapping[str, str]) -> Tree:
        for root in roots.values():
            self.add(root)
        return Tree(
            dict(roots), frozenset(self._folders), dict(self._links), frozenset(self._files)
        )

    def add_module(self, sources: Sources) -> None:
        """Add the search folders, the sources' folders, and all that they include by `../`."""
        manifest = sources.manifest
        search = list(map(sources.locate, (*manifest.include_dirs, *manifest.system_include_dirs)))
        beside = [sources.locate(refs.parent(ref)) for ref in manifest.sources]
        flags = (*manifest.flags, *manifest.cxx_flags, *sum(manifest.source_flags.values(), ()))
        for folder in (*search, *beside):
            self._add_all(folder)
        for path in (*map(sources.locate, sources.digests), *self._patched):
            self.add(path)
        for ref in named_paths((*manifest.link_flags, *flags)):
            if refs.split(ref)[0] in sources.roots:
                self._add_with_libraries(sources.locate(ref))
        self._follow_includes(search, scan_flags(flags))

    def add(self, path: str) -> str | None:
        """Add a file or folder with its parents. Return its real path, or None if missing."""
        if path not in self._resolved:
            parent, name = os.path.split(path)
            folder = self.add(parent)
            self._resolved[path] = real = folder and self._add_child(folder, name)
            if folder and real and real in self._files:
                self._unread.append((folder, real))
        return self._resolved[path]

    def _add_all(self, top: str) -> None:
        pending = [top]
        while pending:
            folder = self.add(pending.pop())
            if folder is None or folder not in self._folders or folder in self._walked:
                continue
            self._walked.add(folder)
            for path in _worth_copying(folder):
                (pending.append if os.path.isdir(path) else self.add)(path)
            if len(self._files) + len(self._folders) > limits.BUNDLE_FILES:
                raise InputError(
                    f"{top} holds more than {limits.BUNDLE_FILES:,} files, too many to copy",
                    "keep the sources and the headers in folders of their own",
                )

    def _add_with_libraries(self, path: str) -> None:
        self.add(path)
        for name in list_folder(path):
            if name.startswith("lib"):
                self.add(f"{path}/{name}")

    def _follow_includes(self, search: list[str], flags: Includes) -> None:
        searched: set[str] = set()
        while self._unread or searched != self._names:
            while self._unread:
                folder, file = self._unread.pop()
                content = self._patched.get(file)
                found = includes_of(file) if content is None else scan_includes(content)
                for token in found.included | found.tested | found.defined | flags.defined:
                    if not (name := token.strip('<>"')).startswith("/") and "\0" not in name:
                        self._names.add(name)
                        self.add(f"{folder}/{name}")
            for name in self._names - searched:
                for folder in search:
                    self.add(f"{folder}/{name}")
            searched |= self._names

    def _add_child(self, folder: str, name: str) -> str | None:
        path = os.path.normpath(os.path.join(folder, name))
        if folder not in self._folders:
            return None
        if path in self._patched:
            exists = self._patched[path] is not None
            if exists:
                self._files.add(path)
            return path if exists else None
        if os.path.islink(path):
            real = os.path.realpath(path)
            if os.path.islink(real):  # a loop
                return None
            self._links[path] = real
            return self.add(real)
        if os.path.isfile(path):
            self._files.add(path)
        elif os.path.isdir(path) or any(p.startswith(f"{path}/") for p in self._patched):
            self._folders.add(path)
        else:
            return None
        return path


def includes_of(path: str) -> Includes:
    try:
        return _includes_of(path, stamp_of(os.stat(path)))
    except OSError:
        return scan_includes(b"")


@functools.lru_cache(maxsize=1 << 15)
def _includes_of(path: str, _stamp: Stamp) -> Includes:
    return scan_includes(Path(path).read_bytes())


def _worth_copying(folder: str) -> Iterator[str]:
    names = list_folder(folder)
    if "pyvenv.cfg" in names or "conda-meta" in names:
        return
    for name in names:
        path = f"{folder}/{name}"
        is_large = os.path.isfile(path) and os.path.getsize(path) > _LARGEST_UNNAMED
        if not (is_large or name.startswith(".") or name.endswith(_NEVER_INCLUDED)):
            yield path
