"""Find what a build for another CPU or an older glibc needs: a g++, and CUDA's libraries.

`toolchain install` keeps both in a cache layer:

toolchains/CPU/gxx-N-glibc-X.Y    g++ N and its sysroot, from conda-forge
toolchains/CPU/cuda-X.Y           NVIDIA's wheels for that CPU
"""

import os
from collections.abc import Iterable

from kernelpkg.cache.layers import Cache
from kernelpkg.host.libraries import cpu_of_file
from kernelpkg.host.toolkits import newest_first
from kernelpkg.model.arch import Cuda
from kernelpkg.model.platform import Platform

INSTALLED = "toolchains"  # the folder of a cache layer that `toolchain install` fills


def cpu_of(platform: Platform) -> str:
    return platform.cpu or os.uname().machine


def is_cross(cpu: str | None) -> bool:
    return bool(cpu) and cpu != os.uname().machine


def installed_compilers(cache: Cache, platform: Platform) -> list[str]:
    """Return the installed g++ programs for `platform`. A plain build uses the machine's own."""
    if not (platform.glibc or is_cross(platform.cpu)):
        return []
    cpu = cpu_of(platform)
    pattern = f"{INSTALLED}/{cpu}/gxx-[0-9]*"
    homes = (home for layer in cache.layers for home in newest_first(layer, pattern))
    return [f"{home}/bin/{cpu}-conda-linux-gnu-g++" for home in homes]


def library_dirs(cache: Cache, cpu: str, cuda: Cuda, own: Iterable[str]) -> list[str]:
    """Return the folders of CUDA's libraries for `cpu`: among `own`, and then those installed."""
    pattern = f"{INSTALLED}/{cpu}/cuda-{cuda}/nvidia/*/lib"
    installed = (folder for layer in cache.layers for folder in newest_first(layer, pattern))
    return [
        folder
        for folder in (*own, *installed)
        if any(cpu_of_file(path) == cpu for path in newest_first(folder, "lib*.so.*")[:1])
    ]


def has_runtime(folders: Iterable[str]) -> bool:
    return any(newest_first(folder, "libcudart.so*") for folder in folders)


def python_config(python_headers: str, cpu: str) -> dict[str, str]:
    """Return the toolchain's `headers` entry for Debian's pyconfig.h, which is in a folder by CPU.

    Only the system's g++ searches there. This machine's will do: both CPUs have the same sizes.
    """
    top, python = os.path.split(python_headers)
    folders = (f"{top}/{name}-linux-gnu/{python}" for name in (cpu, os.uname().machine))
    found = next(filter(os.path.isdir, folders), None)
    return {f"python-config/{cpu}-linux-gnu/{python}": found} if found else {}
