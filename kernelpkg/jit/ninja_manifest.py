"""Turn a tool's ninja build into a manifest that names no compiler, toolkit or GPU."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelpkg.host.facts import package_folder
from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.commands import (
    Command,
    is_toolkit_libraries,
    read_command,
    split,
    without_supplied,
)
from kernelpkg.jit.ninja_file import Build
from kernelpkg.model.arch import Arch
from kernelpkg.model.manifest import Manifest

_SUPPLIED_LINK = re.compile(r"-shared|-ltvm_ffi|-lcudart|-l:libcudart\.so[.\d]*")
_ARCH_MACRO = "-DSGL_CUDA_ARCH="


def manifest_of(name: str, build: Build, folder: Path, gpu: Arch) -> Manifest:
    """Return the manifest of a build that would run in `folder`, or raise NotCovered.

    Its paths are absolute. A build with no CUDA source is filed under `gpu`.
    """
    has_cuda = "cuda" in build.flags
    toolkit = Path(build.nvcc.strip("'")).parent.parent if build.nvcc else None
    cxx, nvcc = (read_command([build.flags.get(kind, "")]) for kind in ("cxx", "cuda"))
    searches = {
        _search_folders(command, toolkit)
        for kind, command in (("cxx", cxx), ("cuda", nvcc))
        if kind in build.flags
    }
    if len(searches) > 1:
        raise NotCovered("its C++ and CUDA sources have different search folders")
    include_dirs, system_include_dirs = searches.pop()
    link_flags = _link_flags(build, toolkit)
    for variable in _variables_that_matter(has_cuda, link_flags):
        raise NotCovered(f"{variable} is set, and the farm would build without it")
    return Manifest(
        name=name,
        version="0",
        kind="library",
        generated=True,
        any_arch=True,
        sources=tuple(os.path.join(folder, source) for source in build.sources),
        include_dirs=include_dirs,
        system_include_dirs=system_include_dirs,
        flags=_without_arch(nvcc),
        cxx_flags=cxx.flags,
        link_flags=link_flags,
        archs=nvcc.archs if has_cuda else (gpu._replace(suffix=""),),
    )


def _search_folders(command: Command, toolkit: Path | None) -> tuple[tuple[str, ...], ...]:
    """Return the plain and the system search folders. A slim pod names a toolkit that it lacks."""
    lists = command.include_dirs, command.system_include_dirs
    if not all(os.path.isabs(folder) for folders in lists for folder in folders):
        raise NotCovered("one of its search folders is a relative path")
    return tuple(without_supplied(f for f in each if f != f"{toolkit}/include") for each in lists)


def _link_flags(build: Build, toolkit: Path | None) -> tuple[str, ...]:
    """Return the link flags, less those of CUDA and tvm-ffi, which the farm supplies."""
    supplied = {f"{toolkit}/lib64", f"{toolkit}/lib", f"{package_folder('tvm_ffi')}/lib"}

    def is_supplied(flag: str) -> bool:
        is_folder = flag.startswith("-L") and {flag[2:], os.path.realpath(flag[2:])} & supplied
        return bool(is_folder or _SUPPLIED_LINK.fullmatch(flag) or is_toolkit_libraries(flag))

    return tuple(flag for flag in split([build.flags["link"]]) if not is_supplied(flag))


def _without_arch(nvcc: Command) -> tuple[str, ...]:
    """Return nvcc's flags, with SGLang's macro for the arch defined by nvcc's own.

    The value is the same, and the recipe then holds for every GPU.
    """
    numbers = [major * 100 + minor * 10 for major, minor in (a.capability for a in nvcc.archs)]
    fixed = f"{_ARCH_MACRO}{numbers[0]}" if len(numbers) == 1 else None
    return tuple(f"{_ARCH_MACRO}__CUDA_ARCH_LIST__" if f == fixed else f for f in nvcc.flags)


def _variables_that_matter(has_cuda: bool, link_flags: tuple[str, ...]) -> Iterator[str]:
    """Yield each variable that could change this build. Many images name CUDA's folders in them."""

    def folders(variable: str) -> Iterator[str]:
        return filter(os.path.isdir, os.environ.get(variable, "").split(":"))

    if has_cuda:
        yield from filter(os.environ.get, ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    yield from (name for name in ("CPATH", "CPLUS_INCLUDE_PATH") if without_supplied(folders(name)))
    searches = any(not re.match(r"-L|-l(c10|torch)", flag) for flag in link_flags)
    if searches and not all(is_toolkit_libraries(f"-L{f}") for f in folders("LIBRARY_PATH")):
        yield "LIBRARY_PATH"
