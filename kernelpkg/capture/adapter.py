"""What `record` and `run` need to know about one tool's cache."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from kernelpkg.model.host import Host

if TYPE_CHECKING:
    from kernelpkg.startup._kernelpkg.observer import Observer

# Runs in the command's own process, with a module of the tool that has just been imported.
Hook = Callable[["Observer", Any], None]

ENGINES_WITH_DEFAULTS = ("sglang", "tensorrt_llm")  # on import, these set other tools' variables
JOURNAL_PREFIX = "kernelpkg-run-"  # of the folder that holds the private caches
HOST_CODE = ("python", "cpu")

# Two patterns that start with a fixed character are searched much faster than one that does not.
_SCRATCH_NAME = re.compile(r"/(?:(?:tmp|locks?)(?:/|$)|tmp\.|\.)")
_SCRATCH_SUFFIX = re.compile(r"\.(?:lock|tmp)(?:\.[0-9]+)?$")


class CacheAdapter(NamedTuple):
    """One cache. A pattern is a regular expression for a file's whole path within the cache."""

    name: str  # the last part of its module's name
    variable: str  # the environment variable that names its folder
    default: Callable[[], str]  # returns the folder that the tool uses when that is unset
    separator: str = ""  # if the variable may list folders, of which the first is written
    within: str = ""  # where the cache is in that folder, if the folder holds more
    binds: tuple[str, ...] = ()  # the facts that its files depend on, beside the GPU's arch
    verb: Literal["compiled", "tuned", "fetched"] = "compiled"  # how the tool fills it

    files: str = r".*"  # the only files that are recorded and seeded; none if it is empty
    dotfile: str = ""  # the name of a hidden file that belongs to an entry; others are scratch
    entry: str = r".*"  # matches a path's start; files with the same match are seeded together
    markers: str = ""  # files whose appearance shows work, if those are not just `files`
    rewrites: bool = False  # the tool writes a file back unchanged, which is no sign of work
    # Files that are rewritten for their new path by `relocate(content, path)`. It raises
    # ValueError for one that is unfinished.
    relocated: str = ""
    relocate: Callable[[bytes, str], bytes] = lambda content, _path: content
    recognised_by: str = ""  # a file that marks a module of any name as this cache
    strip: str = ""  # a prefix of a module's paths that is not part of the cache

    # "usual": `run` uses the tool's own folder, and `record` an empty one.
    # "private": both use a temporary folder; `run` keeps new files in kernelpkg's cache, apart for
    # each binding. This suits a tool whose own key would confuse two of them.
    # "shared": both use the tool's own folder.
    # "fixed": the same, and the variable is not set even if that folder is read-only.
    placement: Literal["usual", "private", "shared", "fixed"] = "usual"
    also_in: Callable[[], Iterable[Path]] = tuple  # more folders that a private one starts from
    # More variables, to turn the cache on. `{folder}` in a value stands for the cache's folder.
    sets: Mapping[str, str] = MappingProxyType({})
    sets_offline: Mapping[str, str] = MappingProxyType({})  # if it is seeded and OFFLINE is set
    chosen_by: tuple[str, ...] = ENGINES_WITH_DEFAULTS  # modules that set the variable if unset
    temporary_in: tuple[str, ...] = ()  # functions that set it to a folder which must stay empty

    hooks: Mapping[str, Hook] = MappingProxyType({})  # by the name of the module to wait for
    callers: tuple[str, ...] = ()  # the packages whose compilers write to this cache
    # Lets the command start before it is seeded. `gates(argv, is_named)` returns Python modules;
    # the command waits for the seeding when it has imported any of them. `is_named` is True if
    # `run` was given a recording of this cache.
    gates: Callable[[Sequence[str], bool], tuple[str, ...]] = lambda _argv, _is_named: ()

    @property
    def is_tuning(self) -> bool:
        return self.verb == "tuned"

    @property
    def is_kept(self) -> bool:
        """True if `run` keeps what the tool adds to a private folder.

        kernelpkg's own tuner, whose adapter has markers, keeps its own results.
        """
        return (self.is_tuning or self.placement == "private") and not self.markers

    def holds(self, path: str) -> bool:
        """Return True if the file is one to record and to seed."""
        is_named = self.files == ".*" or re.fullmatch(self.files, path)
        return bool(is_named) and not _is_scratch(path.removesuffix(self.dotfile))

    def shows_work(self, path: str) -> bool:
        """Return True if writing the file means that something was compiled, tuned or fetched."""
        if self.markers:
            return bool(re.fullmatch(self.markers, path))
        return self.holds(path) and not _is_scratch(path)  # a hit may touch the dotfile

    def folder_in(self, value: str) -> str:
        """Return the folder that the tool writes to when its variable has this value."""
        return os.path.expanduser(value.partition(self.separator)[0] if self.separator else value)

    def entry_of(self, path: str) -> str:
        """Return the name of the entry that a file belongs to."""
        match = re.match(self.entry, path)
        return match[0] if match else path

    def requirements(self, host: Host) -> dict[str, str]:
        """Return the facts to bind a recording to. A package that is not installed is left out."""
        names = ("capability", *(["gpu"] if self.is_tuning else []), *self.binds)
        return {name: value for name in names if (value := host.fact(name))}

    def members(self, paths: Iterable[str]) -> dict[str, str]:
        """Map each path in the cache to the file of a module that belongs there."""
        strip = re.compile(f"^{self.strip}").sub
        stripped = {strip("", path) if self.strip else path: path for path in paths}
        return {inside: path for inside, path in stripped.items() if self.holds(inside)}


def _is_scratch(path: str) -> bool:
    return bool(_SCRATCH_NAME.search(f"/{path}") or _SCRATCH_SUFFIX.search(path))


FOLDERS = r".*(?=/)"  # for `entry`: each folder is one entry


def packages(*names: str) -> tuple[str, ...]:
    """Return the facts that stand for these distributions' versions."""
    return tuple(f"package:{name}" for name in names)


def adapter_for(
    name: str, files: Iterable[str], adapters: Sequence[CacheAdapter]
) -> CacheAdapter | None:
    """Return the cache that a `files` module belongs in, by its name or else by its files."""
    last = name.rpartition("/")[2].replace("_", "-")
    if named := next((a for a in adapters if a.name == last and a.files), None):
        return named
    marked = [adapter for adapter in adapters if adapter.recognised_by]
    return next((a for path in files for a in marked if re.fullmatch(a.recognised_by, path)), None)
