"""Get the bundle for a library that a tool is about to build with ninja."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.errors import KernelpkgError
from kernelpkg.host.facts import package_folder, package_version
from kernelpkg.host.probe import find_hosts
from kernelpkg.jit import ninja_file, own_build
from kernelpkg.jit.adapter import JitAdapter, NotCovered, name_below
from kernelpkg.jit.ninja_manifest import manifest_of
from kernelpkg.jit.own_files import Workspace, bind_copy
from kernelpkg.jit.serve import Request
from kernelpkg.model import codec, refs
from kernelpkg.runtime import journal
from kernelpkg.runtime.library import load_library
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.local import Sources

# Their files are named by package even in an editable install, as in SGLang's own images.
_PACKAGES = ("sglang", "torch", "flashinfer")
# The copy has no libraries, so the linker would go on to the system's of the same name.
_IN_BUILD_FOLDER = re.compile(r"-L(\$\{\.\}|[^/$])")

_folders: dict[str, Path] = {}  # by a loaded bundle's digest: the build that it stands for


class NinjaBuild(NamedTuple):
    """One build. `tool` is the first part of its module's name."""

    tool: str
    folder: Path  # the real path of the folder where the tool has written any inline sources
    ninja: str  # the text of its build.ninja
    arch_variable: str
    has_own_build: Callable[[], bool] | None = None  # by default, ninja is asked
    no_jit_variable: str = ""

    @property
    def library(self) -> Path:
        return self.folder / f"{ninja_file.library_name(self.ninja)}.so"

    @property
    def name(self) -> str:
        return name_below(f"{self.tool}/", self.library.stem)


def load(build: NinjaBuild) -> Any | None:
    """Return the build as a loaded `tvm_ffi.Module`, or None if the tool is to build it."""
    with or_left_to_tool(build):
        if entry := obtain(build):
            if _folders.setdefault(entry.bundle.digest, build.folder) != build.folder:
                raise NotCovered("it would share its static data with the same build elsewhere")
            return load_library(entry)
    return None


def obtain(build: NinjaBuild) -> Entry | None:
    """Wait for the build's bundle and return it. Return None if the tool has a hit of its own."""
    adapter = JitAdapter(
        build.tool,
        name_of=lambda _: build.name,
        describe=describe,
        has_own_build=_has_own_build,
        arch_variable=build.arch_variable,
        no_jit_variable=build.no_jit_variable,
    )
    return next(iter(Request(adapter, build).obtain()), None)


@contextmanager
def or_left_to_tool(build: NinjaBuild) -> Iterator[None]:
    """Turn a failure of kernelpkg's into a warning. If the sources are at fault, the tool says."""
    try:
        yield
    except KernelpkgError as error:
        if journal.is_recording(settings := load_settings()):
            journal.note(settings, journal.Event(build.name, "not covered", error.message))
        log.warn_once(f"{build.name} is left to {build.tool}: {error.message}")


def describe(build: NinjaBuild, settings: Settings) -> Sources:
    """Return the build's sources, labelled with a hash of them, or raise NotCovered."""
    steps = ninja_file.read_build(build.ninja)
    manifest = manifest_of(build.name, steps, build.folder, find_hosts(settings)[0].arch)
    # The folder of inline sources is named by a hash that has paths in it, so it gets a fixed name.
    searched = map(os.path.realpath, manifest.include_dirs + manifest.system_include_dirs)
    is_searched = any(map(build.folder.is_relative_to, searched))
    folders = {} if is_searched else {"inline": str(build.folder)}
    packaged = {folder: f"${{{name}}}" for name in _PACKAGES if (folder := package_folder(name))}
    sources = bind_copy(manifest, Workspace(build.folder / ".kernelpkg", folders, packaged))
    for flag in sources.manifest.flags + sources.manifest.cxx_flags:
        if flag.startswith("-D") and refs.roots_in(flag):
            raise NotCovered(f"the macro {flag[2:].partition('=')[0]} holds a path of this machine")
    if any(map(_IN_BUILD_FOLDER.match, sources.manifest.link_flags)):
        raise NotCovered("it looks for libraries in its build folder")
    packages = [package_version(name) for name in sorted(sources.roots) if name != refs.OWN]
    label = codec.digest_of([sources.key, Path(sources.roots[refs.OWN]).name, packages])
    return sources._replace(manifest=sources.manifest._replace(version=f"0+{label[:12]}"))


def _has_own_build(build: NinjaBuild, sources: Sources) -> bool:
    if build.has_own_build:
        return build.has_own_build()
    return own_build.is_up_to_date(build.library, sources)
