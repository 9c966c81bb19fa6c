"""A private copy of all that a module's compilers could read: for patches, and for other machines.

The copy keeps the real layout, symlinks included, below some other folder. So `../` in an #include
means there what it means here.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm.compile.directives import Mentions, mentions_in_flags, read_mentions
from build_farm.compile.link import named_paths
from build_farm.compile.reads import mentions_of
from kernelpkg.errors import InputError
from kernelpkg.files import list_folder
from kernelpkg.model import limits, refs
from kernelpkg.sources.local import Sources

_LARGEST_UNNAMED = 16 * limits.MIB  # a larger file is copied only if something names it
_NEVER_INCLUDED = (".py", ".pyc", ".so", ".o", ".whl", ".log", ".md", ".cubin", ".zst")


class Tree(NamedTuple):
    """All paths are absolute, and have no symlink before their last segment."""

    roots: Mapping[str, str]
    folders: frozenset[str]
    links: Mapping[str, str]
    files: frozenset[str]

    def plant(self, top: Path, content_of: Callable[[str], str]) -> dict[str, str]:
        """Lay the tree out below `top`, with each file a link to its content. Gives the roots."""
        for folder in sorted(self.folders):
            os.makedirs(f"{top}{folder}", exist_ok=True)
        for link, target in self.links.items():
            os.symlink(f"{top}{target}", f"{top}{link}")
        for file in self.files:
            os.symlink(content_of(file), f"{top}{file}")
        return {name: f"{top}{root}" for name, root in self.roots.items()}


def collect(sources: Sources, patched: Mapping[str, bytes | None], skipped: Path) -> Tree:
    """The search folders and the sources' folders, and whatever their files reach by `../`.

    `skipped` is the cache, which may lie within a root.
    """
    manifest = sources.manifest
    collector = _Collector(patched, os.path.realpath(skipped))
    search = [sources.locate(r) for r in (*manifest.include_dirs, *manifest.system_include_dirs)]
    flags = (*manifest.flags, *manifest.cxx_flags, *sum(manifest.source_flags.values(), ()))
    for folder in (*search, *(sources.locate(refs.parent(ref)) for ref in manifest.sources)):
        collector.add_all(folder)
    for path in (*map(sources.locate, sources.digests), *patched):
        collector.add(path)
    for ref in (*named_paths(manifest.link_flags), *named_paths(flags)):
        if refs.split(ref)[0] in sources.roots:
            collector.add_with_libraries(sources.locate(ref))
    collector.follow_includes(search, mentions_in_flags(flags))
    return collector.tree(sources.roots)


def of_files(roots: Mapping[str, str], paths: Iterable[str]) -> Tree:
    collector = _Collector({}, "")
    for path in paths:
        collector.add(path)
    return collector.tree(roots)


class _Collector:
    def __init__(self, patched: Mapping[str, bytes | None], skipped: str) -> None:
        self.folders = {"/"}
        self.links: dict[str, str] = {}
        self.files: set[str] = set()
        self._patched = patched
        self._walked = {skipped}
        self._resolved: dict[str, str | None] = {"": "/", "/": "/"}
        self._unread: list[tuple[str, str]] = []

    def tree(self, roots: Mapping[str, str]) -> Tree:
        for root in roots.values():
            self.add(root)
        return Tree(dict(roots), frozenset(self.folders), self.links, frozenset(self.files))

    def add(self, path: str) -> str | None:
        """Add a file or a folder, with all that leads to it. Gives its real path, if it exists."""
        if path not in self._resolved:
            parent, name = os.path.split(path)
            folder = self.add(parent)
            self._resolved[path] = real = folder and self._add_child(folder, name)
            if folder and real and real in self.files:
                self._unread.append((folder, real))
        return self._resolved[path]

    def add_all(self, top: str) -> None:
        pending = [top]
        while pending:
            folder = self.add(pending.pop())
            if folder is None or folder not in self.folders or folder in self._walked:
                continue
            self._walked.add(folder)
            for path in _worth_copying(folder):
                pending.append(path) if os.path.isdir(path) else self.add(path)
            if len(self.files) + len(self.folders) > limits.BUNDLE_FILES:
                raise InputError(
                    f"{top} holds more than {limits.BUNDLE_FILES:,} files, too many to copy",
                    "keep the sources and the headers in folders of their own",
                )

    def add_with_libraries(self, path: str) -> None:
        self.add(path)
        for name in list_folder(path):
            if name.startswith("lib"):
                self.add(f"{path}/{name}")

    def follow_includes(self, search: list[str], flags: Mentions) -> None:
        tried: set[str] = set()
        while self._unread:
            folder, file = self._unread.pop()
            content = self._patched.get(file)
            found = mentions_of(file) if content is None else read_mentions(content)
            for token in found.included | found.tested | found.defined | flags.defined:
                name = token.strip('<>"')
                for place in (folder, *(() if name in tried else search)):
                    if not name.startswith("/") and "\0" not in name:
                        self.add(f"{place}/{name}")
                tried.add(name)

    def _add_child(self, folder: str, name: str) -> str | None:
        path = os.path.normpath(os.path.join(folder, name))
        if folder not in self.folders:
            return None
        if path in self._patched:
            exists = self._patched[path] is not None
            self.files.update([path] * exists)
            return path if exists else None
        if os.path.islink(path):
            real = os.path.realpath(path)
            if os.path.islink(real):  # a loop
                return None
            self.links[path] = real
            return self.add(real)
        if os.path.isfile(path):
            self.files.add(path)
        elif os.path.isdir(path) or any(p.startswith(f"{path}/") for p in self._patched):
            self.folders.add(path)
        else:
            return None
        return path


def _worth_copying(folder: str) -> Iterator[str]:
    names = list_folder(folder)
    if "pyvenv.cfg" in names or "conda-meta" in names:
        return
    for name in names:
        path = f"{folder}/{name}"
        is_large = os.path.isfile(path) and os.path.getsize(path) > _LARGEST_UNNAMED
        if not (is_large or name.startswith(".") or name.endswith(_NEVER_INCLUDED)):
            yield path
