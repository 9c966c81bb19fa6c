"""Where CUDA compilers are kept: by the system, by pip, by conda and by `toolchain install`."""

import functools
import glob
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from build_farm.toolchains.components import COMPONENTS
from build_farm.toolchains.inspect import Inspector
from build_farm.toolchains.toolchain import Need, Toolchain, verdicts
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import HostError
from kernelpkg.host import facts
from kernelpkg.model.host import Host, version_tuple

INSTALLED = "toolchains"  # the folder of a cache layer that `toolchain install` fills


def find_toolchains(cache: Cache) -> list[Toolchain]:
    """Every compiler on this machine, usable or not, in the order of search."""
    cache_dir = None
    with suppress(HostError):
        cache_dir = cache.writable / "units" / "compilers"
    inspector = Inspector(cache_dir)
    found: dict[str, Toolchain] = {}
    for origin, home in _homes(cache):
        nvcc = home if origin == "PATH" else f"{home}/bin/nvcc"
        if os.path.exists(nvcc):
            toolchain = inspector.nvcc(nvcc, origin)
            parts = toolchain.environment.get("CICC_PATH", nvcc)  # a wrapper is no second toolkit
            found.setdefault(os.path.realpath(nvcc if toolchain.problem else parts), toolchain)
        elif origin == "CUDA_HOME" and not _nvrtc_in(home):
            found[home] = Toolchain("nvcc", nvcc, origin, problem="there is no such file")
        for library in _nvrtc_in(home):
            if (real := os.path.realpath(library)) not in found:
                found[real] = inspector.nvrtc(library, origin, _headers_beside(library))
    return [t if t.problem else _with_python_packages(t) for t in found.values()]


def survey(cache: Cache, host: Host | None = None) -> list[tuple[Toolchain, str | None]]:
    """Every compiler, with why it is not the one to build a cubin for `host`, or None."""
    return verdicts(find_toolchains(cache), Need(arch=host.arch if host else None, host=host))


def homes_in(installed: str | Path) -> list[str]:
    """Where nvcc's `bin` may be, in a conda prefix or in a folder of wheels."""
    return [str(installed), *_newest_first(installed, "nvidia/cu[0-9]*")]


def _homes(cache: Cache) -> Iterator[tuple[str, str]]:
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        yield "CUDA_HOME", os.path.abspath(home)
    if nvcc := shutil.which("nvcc"):
        yield "PATH", os.path.abspath(nvcc)
    for layer in cache.layers:
        for home in _newest_first(layer, f"{INSTALLED}/[0-9]*"):
            yield from (("installed", h) for h in homes_in(home))
    for folder in _wheel_folders(tuple(sys.path)):
        yield "pip", folder
    for prefix in dict.fromkeys(filter(None, (os.environ.get("CONDA_PREFIX"), sys.prefix))):
        if os.path.isdir(f"{prefix}/conda-meta"):
            yield "conda", prefix
    for top in ("/usr/local", "/opt"):
        yield from (("system", h) for h in (f"{top}/cuda", *_newest_first(top, "cuda-*")))


@functools.cache
def _wheel_folders(search: tuple[str, ...]) -> list[str]:
    """CUDA 13's wheels share nvidia/cu13. CUDA 12's have a folder each, such as nvidia/curand."""
    sites = dict.fromkeys(map(os.path.abspath, filter(None, search)))
    return [folder for site in sites for folder in _newest_first(site, "nvidia/*")]


def _newest_first(top: str | Path, pattern: str) -> list[str]:
    def version(path: str) -> tuple[tuple[int, ...], str]:
        return version_tuple(re.sub(r"^\D*", "", os.path.basename(path))), path

    return sorted(glob.glob(f"{glob.escape(str(top))}/{pattern}"), key=version, reverse=True)


def _nvrtc_in(home: str) -> list[str]:
    return _newest_first(home, "lib*/libnvrtc.so.[0-9][0-9]")


def _headers_beside(library: str) -> list[str]:
    home = Path(library).parents[1]
    if home.name == "cuda_nvrtc":
        return [f"{home.parent}/{wheel}/include" for wheel in ("cuda_runtime", "cuda_cccl")]
    top = [*_newest_first(home, f"targets/{os.uname().machine}-linux"), home][0]
    return [f"{top}/include", f"{top}/include/cccl"]


def _with_python_packages(toolchain: Toolchain) -> Toolchain:
    """Add what this Python has: NVIDIA's optional wheels, tvm-ffi, and its own headers."""
    headers = dict(toolchain.headers)
    libraries = list(toolchain.library_dirs)
    ffi = None
    if toolchain.compiler == "nvcc":
        for folder in _wheel_folders(tuple(sys.path)):
            shared = re.fullmatch(r"cu(\d+)", name := os.path.basename(folder))
            if toolchain.cuda.major == (int(shared[1]) if shared else 12) and (
                shared or name.removeprefix("cuda_") in {c.extra for c in COMPONENTS}
            ):
                headers.setdefault(f"wheel-{name}", f"{folder}/include")
                libraries.append(f"{folder}/lib")
        if package := facts.package_folder("tvm_ffi"):
            ffi = facts.lookup("tvm-ffi")
            headers["tvm-ffi"] = f"{package}/include"
            if not os.path.isdir(f"{package}/include/dlpack"):
                headers["dlpack"] = f"{package}/3rdparty/dlpack/include"
        headers["python"] = sysconfig.get_path("include")
    toolchain = toolchain._replace(headers=headers, environment=dict(toolchain.environment))
    return toolchain._replace(
        library_dirs=tuple(dict.fromkeys(filter(os.path.isdir, libraries))),
        components=tuple(c.extra for c in COMPONENTS if toolchain.has_header(c.header)),
        tvm_ffi=ffi,
        cpu=os.uname().machine,
    )
