"""Describe one of tvm-ffi's builds as a module, and load that module's bundle."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tvm_ffi.libinfo import find_libtvm_ffi

from kernelpkg import log
from kernelpkg.adapters.tvm_ffi import ninja_file
from kernelpkg.errors import KernelpkgError
from kernelpkg.host.facts import package_version
from kernelpkg.host.probe import find_hosts
from kernelpkg.jit import own_build
from kernelpkg.jit.adapter import JitAdapter, NotCovered, name_below
from kernelpkg.jit.commands import is_toolkit_libraries, read_command, split, without_supplied
from kernelpkg.jit.own_files import Workspace, bind_copy
from kernelpkg.jit.serve import Request
from kernelpkg.model import codec, refs
from kernelpkg.model.manifest import Manifest
from kernelpkg.runtime import journal
from kernelpkg.runtime.library import load_library
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.local import Sources

_folders: dict[str, Path] = {}  # by a loaded bundle's digest: the build that it stands for


class Spec(NamedTuple):
    folder: Path  # where tvm-ffi would build
    ninja: str  # the text of its build.ninja

    @property
    def library(self) -> Path:
        return self.folder / f"{ninja_file.library_name(self.ninja)}.so"

    @property
    def name(self) -> str:
        return name_below("tvm-ffi/", self.library.stem)


def load(folder: Path) -> Any | None:
    """Return the loaded module for the build in `folder`, or None if tvm-ffi is to build it.

    No failure of kernelpkg's stops the program. If the sources are at fault, tvm-ffi says so.
    """
    spec = Spec(folder.resolve(), (folder / "build.ninja").read_text())
    try:
        entries = Request(_ADAPTER, spec).obtain()
        if not entries:  # tvm-ffi has a hit of its own
            return None
        if _folders.setdefault(entries[0].bundle.digest, spec.folder) != spec.folder:
            raise NotCovered("it would share its static data with the same build in another folder")
        return load_library(entries[0])
    except KernelpkgError as error:
        if journal.is_recording(settings := load_settings()):
            journal.note(settings, journal.Event(spec.name, "not covered", error.message))
        log.warn_once(f"{spec.name} is left to tvm-ffi: {error.message}")
        return None


def describe(spec: Spec, settings: Settings) -> Sources:
    """Return the build's sources, labelled with a hash of them, or raise NotCovered."""
    manifest = _manifest(spec, settings)
    # The folder of inline sources is named by a hash that has paths in it, so it gets a fixed name.
    searched = map(os.path.realpath, manifest.include_dirs + manifest.system_include_dirs)
    is_searched = any(map(spec.folder.is_relative_to, searched))
    folders = {} if is_searched else {"inline": str(spec.folder)}
    sources = bind_copy(manifest, Workspace(spec.folder / ".kernelpkg", folders, {}))
    packages = [package_version(name) for name in sorted(sources.roots) if name != refs.OWN]
    label = codec.digest_of([sources.key, Path(sources.roots[refs.OWN]).name, packages])
    return sources._replace(manifest=sources.manifest._replace(version=f"0+{label[:12]}"))


def _manifest(spec: Spec, settings: Settings) -> Manifest:
    build = ninja_file.read_build(spec.ninja)
    has_cuda = "compile_cuda" in build.flags
    cxx, nvcc = (read_command([build.flags.get(rule, "")]) for rule in ("compile", "compile_cuda"))
    searches = {
        (without_supplied(command.include_dirs), without_supplied(command.system_include_dirs))
        for rule, command in (("compile", cxx), ("compile_cuda", nvcc))
        if rule in build.flags
    }
    if len(searches) > 1:
        raise NotCovered("its C++ and CUDA sources have different search folders")
    include_dirs, system_include_dirs = searches.pop()
    if not all(map(os.path.isabs, include_dirs + system_include_dirs)):
        raise NotCovered("one of its search folders is a relative path")
    supplied = {"-shared", "-ltvm_ffi", "-lcudart", f"-L{Path(find_libtvm_ffi()).parent}"}
    supplied.add(f"-L{Path(build.nvcc).parent.parent / 'lib64'}")
    link = [
        f for f in split([build.flags["link"]]) if not (f in supplied or is_toolkit_libraries(f))
    ]
    for variable in _variables_that_matter(has_cuda, has_link_flags=bool(link)):
        raise NotCovered(f"{variable} is set, and the farm would build without it")
    return Manifest(
        name=spec.name,
        version="0",
        kind="library",
        generated=True,
        sources=build.sources,
        include_dirs=include_dirs,
        system_include_dirs=system_include_dirs,
        flags=nvcc.flags,
        cxx_flags=cxx.flags,
        link_flags=tuple(link),
        archs=nvcc.archs if has_cuda else (find_hosts(settings)[0].arch._replace(suffix=""),),
    )


def _variables_that_matter(has_cuda: bool, has_link_flags: bool) -> Iterator[str]:
    """Yield each variable that could change this build. Many images name CUDA's folders in them."""

    def folders(variable: str) -> Iterator[str]:
        return filter(os.path.isdir, os.environ.get(variable, "").split(":"))

    if has_cuda:
        yield from filter(os.environ.get, ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    yield from (name for name in ("CPATH", "CPLUS_INCLUDE_PATH") if without_supplied(folders(name)))
    if has_link_flags and not all(is_toolkit_libraries(f"-L{f}") for f in folders("LIBRARY_PATH")):
        yield "LIBRARY_PATH"


_ADAPTER = JitAdapter(
    "tvm-ffi",
    name_of=lambda spec: spec.name,
    describe=describe,
    has_own_build=lambda spec, sources: own_build.is_up_to_date(spec.library, sources),
    arch_variable="TVM_FFI_CUDA_ARCH_LIST",
)
