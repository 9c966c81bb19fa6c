"""Refuse a cross build that would link to a library of another CPU, before anything is compiled."""

import os
from collections.abc import Iterator, Sequence

from kernelpkg.errors import BuildError
from kernelpkg.host.libraries import cpu_of_file
from kernelpkg.model.flags import named_paths
from kernelpkg.sources.local import Sources


def check_links(sources: Sources, cpu: str, supplied: Sequence[str]) -> None:
    """Raise if link_flags name a library of which no copy is for `cpu`.

    `supplied` are the toolchain's library folders, which the linker searches too.
    """
    for paths in _candidates(sources, supplied):
        found = {path: cpu_of_file(path) for path in paths if os.path.isfile(path)}
        if found and not {cpu, None} & {*found.values()}:  # None may be a linker script
            path, other = next(iter(found.items()))
            raise BuildError(
                f"it links to {path}, which is for {other} and not {cpu}",
                f"build it on a machine whose CPU is {cpu}, or link to that CPU's library",
            )


def _candidates(sources: Sources, supplied: Sequence[str]) -> Iterator[list[str]]:
    """Yield, for each library in link_flags, the paths at which the linker may find it."""
    flags = sources.manifest.link_flags
    paths = list(map(sources.locate, named_paths(flags)))
    yield from ([path] for path in paths)
    folders = [*filter(os.path.isdir, paths), *supplied]
    for name in (flag[2:] for flag in flags if flag.startswith("-l")):
        files = [name[1:]] if name.startswith(":") else [f"lib{name}.so", f"lib{name}.a"]
        yield [f"{folder}/{file}" for folder in folders for file in files]
