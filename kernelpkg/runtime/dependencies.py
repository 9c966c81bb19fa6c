"""Load the shared libraries that a bundle needs, so that the dynamic linker finds each by its name.

A bundle has no rpath, since its packages may be installed anywhere. Its recipe names their folders
by ref instead. A library that the process has already is kept. Any other is sought there, then in
NVIDIA's wheels, on the system and in the toolkits.
"""

import ctypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.errors import FormatError
from kernelpkg.files import read_bounded
from kernelpkg.host import facts, libraries
from kernelpkg.model import refs
from kernelpkg.model.elf import Library
from kernelpkg.model.flags import named_paths
from kernelpkg.sources.hashing import hash_source
from kernelpkg.sources.packages import package_folders

DRIVER = ("libcuda.so", "libnvidia-")

_RUNTIME = "libcudart.so"  # the bundle was matched with the host's, which torch will load too
_SHARED = re.compile(r".*\.so(\.\d+)*")
_STUBS = re.compile(r"/stubs(/[^/]*)?$")  # a folder of libraries that are only for linking to
_ORIGIN = re.compile(r"\$ORIGIN\b|\$\{ORIGIN\}")


class Dependencies:
    """Those of one entry. After `load`, `missing` has each that is absent, and what needs it."""

    def __init__(self, entry: Entry) -> None:
        self.missing: dict[str, str] = {}
        self._entry = entry
        linked = filter(_SHARED.fullmatch, entry.bundle.inputs.files)
        named = named_paths(entry.bundle.recipe.get("link_flags", ()))
        paths = [path for ref in (*linked, *named) for path in _places(ref, entry.roots)]
        paths = [path for path in paths if not _STUBS.search(path)]
        self._files = [
            p for p in dict.fromkeys(paths) if _SHARED.fullmatch(p) and os.path.isfile(p)
        ]
        self.folders = [
            *dict.fromkeys([*map(os.path.dirname, self._files), *filter(os.path.isdir, paths)])
        ]
        self._read: dict[str, Library | None] = {}
        self._seen: set[str] = set()
        self._found: dict[str, str] = {}  # the path of each of the packages' libraries, by soname

    def load(self) -> None:
        for soname in self._entry.bundle.libraries:
            if is_loaded(soname):
                self._warn_of_another_copy(soname)
            self._load(soname, "", ())
        if stuck := {name: path for name, path in self._found.items() if not is_loaded(name)}:
            _load_together(stuck)

    def _load(self, soname: str, needed_by: str, nearby: Sequence[str]) -> None:
        """Load a library after those that it needs in turn. `nearby` are searched first."""
        if soname in self._seen or is_loaded(soname):
            return
        self._seen.add(soname)
        if soname.startswith(_RUNTIME) and _load_installed(soname):
            return
        found = None if soname.startswith(DRIVER) else self._find(soname, nearby)
        if found is None:
            if not _load_installed(soname):
                self.missing[soname] = needed_by
            return
        path, library = found
        folder = os.path.dirname(path)
        rpath = [
            folder.join(_ORIGIN.split(item)) for text in library.rpath for item in text.split(":")
        ]
        for needed in library.needed:
            self._load(needed, soname, [*filter(os.path.isabs, rpath), folder])
        self._found[soname] = path
        opens(path)

    def _find(self, soname: str, nearby: Sequence[str]) -> tuple[str, Library] | None:
        """Return a package's library. A wheel keeps no link, so its file may have another name."""
        if "/" in soname:
            return None
        for path in (f"{folder}/{soname}" for folder in nearby):
            if library := self._library(path):
                return path, library
        for path in self._files:
            library = self._library(path)
            if library and (library.soname or os.path.basename(path)) == soname:
                return path, library
        for path in (f"{folder}/{soname}" for folder in self.folders):
            if library := self._library(path):
                return path, library
        return None

    def _library(self, path: str) -> Library | None:
        if path not in self._read:
            self._read[path] = None
            with suppress(OSError, FormatError):  # a linker script may be named like a library
                if (library := libraries.read_library_file(path)).cpu == os.uname().machine:
                    self._read[path] = library
        return self._read[path]

    def _warn_of_another_copy(self, soname: str) -> None:
        """Warn if the process has another library of this name than the one that was linked."""
        linked = [path for path in self._files if soname.startswith(os.path.basename(path))]
        loaded = facts.mapped_file(soname) if linked else None
        if loaded is None or loaded in map(os.path.realpath, linked):
            return
        if hash_source(loaded) not in (None, *map(hash_source, linked)):
            log.warn_once(
                f"{self._entry.bundle.name} was linked to {linked[0]}, and will use {loaded}, "
                "which this process has loaded already"
            )


def opens(name: str, mode: int = 0) -> bool:
    try:
        ctypes.CDLL(name, mode)
    except OSError:
        return False
    return True


def is_loaded(soname: str) -> bool:
    return "/" not in soname and opens(soname, os.RTLD_NOLOAD)


def _places(ref: str, roots: refs.Roots) -> Iterator[str]:
    """Yield where a ref is here. With no sources, only its packages are known."""
    root, rest = refs.split(ref)
    if root is not None:
        for top in [roots[root]] if root in roots else package_folders(root):
            yield refs.join(top, rest)


def _load_installed(soname: str) -> bool:
    """Load a library that no package of the recipe has. Return False if it is missing.

    Wheels come before the system's copy: torch will load theirs, and must not find another.
    """

    def in_any(folders: Iterable[str]) -> bool:
        return any(opens(f"{folder}/{soname}") for folder in folders)

    if "/" in soname:
        return False
    if soname.startswith(DRIVER):
        return opens(soname)  # a toolkit has only stubs of these
    return in_any(libraries.wheel_folders()) or opens(soname) or in_any(libraries.toolkit_folders())


def _load_together(paths: dict[str, str]) -> None:
    """Load libraries by name, through one that needs them all and has their folders as its rpath.

    Opening each by its path will not do for one with no soname, or two that need each other.
    """
    from kernelpkg.model.elf_stub import needing  # few libraries need it

    folders = dict.fromkeys(map(os.path.dirname, paths.values()))
    names = (name if os.path.basename(path) == name else path for name, path in paths.items())
    with suppress(OSError, AttributeError):  # loading the bundle then says what is wrong
        like = read_bounded(next(iter(paths.values())), 64)
        # It stays open, since the dynamic linker would take a later file of that number for it.
        stub = os.memfd_create("kernelpkg-dependencies")
        os.write(stub, needing(like, [*map(os.fsencode, names)], [*map(os.fsencode, folders)]))
        opens(f"/proc/self/fd/{stub}")
