"""Find the CUDA compilers of the system, of pip, of conda and of `toolchain install`."""

import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from build_farm.toolchains import cross
from build_farm.toolchains.components import COMPONENTS
from build_farm.toolchains.cross import INSTALLED
from build_farm.toolchains.inspect import Inspector
from build_farm.toolchains.toolchain import Need, Toolchain, choose, why_not
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import HostError
from kernelpkg.host import facts, toolkits
from kernelpkg.host.toolkits import newest_first
from kernelpkg.model.host import Host
from kernelpkg.model.platform import DEFAULT_PLATFORM, Platform


def find_toolchains(cache: Cache, platform: Platform = DEFAULT_PLATFORM) -> list[Toolchain]:
    """Return every compiler on this machine, usable or not, in the order of search.

    With a `platform`, each nvcc is paired with a g++ for it, and NVRTC is left out.
    """
    layer = None
    with suppress(HostError):
        layer = cache.writable
    inspector = Inspector(layer)
    installed = cross.installed_compilers(cache, platform)
    found: dict[str, Toolchain] = {}
    for origin, home in _homes(cache):
        nvcc = home if origin == "PATH" else f"{home}/bin/nvcc"
        if os.path.exists(nvcc):
            toolchain = inspector.nvcc(nvcc, origin, platform, installed)
            parts = toolchain.environment.get("CICC_PATH", nvcc)  # a wrapper shares its cicc
            found.setdefault(os.path.realpath(nvcc if toolchain.problem else parts), toolchain)
        elif origin == "CUDA_HOME" and not _nvrtc_in(home):
            problem = "there is no such file"
            found[home] = Toolchain("nvcc", nvcc, origin, problem=problem, platform=platform)
        for library in () if platform else _nvrtc_in(home):
            if (real := os.path.realpath(library)) not in found:
                found[real] = inspector.nvrtc(library, origin, _headers_beside(library))
    if any(toolchain.refuses_cxx for toolchain in found.values()):
        found |= {
            k: t._replace(problem="it would ignore CXX")
            for k, t in found.items()
            if t.compiler == "nvrtc"
        }
    return [t if t.problem else _for_cpu(_with_python_packages(t), cache) for t in found.values()]


def toolchains_for_build(cache: Cache, platform: Platform) -> list[Toolchain]:
    """Return the compilers for cubins, which suit any platform, and those for its libraries."""
    return find_toolchains(cache) + (find_toolchains(cache, platform) if platform else [])


def warn_if_passed_over(toolchains: Iterable[Toolchain]) -> None:
    """Warn if the toolkit that CUDA_HOME names is unusable, since another may be taken for it."""
    for toolchain in toolchains:
        if toolchain.origin == "CUDA_HOME" and toolchain.compiler == "nvcc" and toolchain.problem:
            log.warn_once(f"CUDA_HOME's {toolchain.path} is not used: {toolchain.problem}")


def survey(
    cache: Cache, host: Host | None = None, platform: Platform = DEFAULT_PLATFORM
) -> list[tuple[Toolchain, str | None]]:
    """Return each compiler, and why it would not build a cubin for `host` (None if it would).

    With a `platform`, the question is a library for that.
    """
    toolchains = find_toolchains(cache, platform)
    need = Need("library" if platform else "cubin", host and host.arch, None, host, platform)
    usable = [toolchain for toolchain in toolchains if not why_not(toolchain, need)]
    chosen = choose(usable, need) if usable else None
    preferred = chosen and f"{chosen} ({chosen.origin}) is preferred"
    return [(t, None if t is chosen else why_not(t, need) or preferred) for t in toolchains]


def homes_in(installed: str | Path) -> list[str]:
    """Return the folders that may hold `bin/nvcc`, in a conda prefix or a folder of wheels."""
    return [str(installed), *newest_first(installed, "nvidia/cu[0-9]*")]


def _homes(cache: Cache) -> Iterator[tuple[str, str]]:
    yield from (("CUDA_HOME", home) for home in toolkits.named_folders()[:1])
    if nvcc := shutil.which("nvcc"):
        yield "PATH", os.path.abspath(nvcc)
    for layer in cache.layers:
        for home in newest_first(layer, f"{INSTALLED}/[0-9]*"):
            yield from (("installed", h) for h in homes_in(home))
    yield from (("pip", folder) for folder in toolkits.wheel_folders())
    for prefix in toolkits.environment_folders():
        if os.path.isdir(f"{prefix}/conda-meta"):
            yield "conda", prefix
    yield from (("system", home) for home in toolkits.system_folders())


def _nvrtc_in(home: str) -> list[str]:
    return newest_first(home, "lib*/libnvrtc.so.[0-9][0-9]")


def _headers_beside(library: str) -> list[str]:
    home = Path(library).parents[1]
    if home.name == "cuda_nvrtc":
        return [f"{home.parent}/{wheel}/include" for wheel in ("cuda_runtime", "cuda_cccl")]
    top = [*newest_first(home, f"targets/{os.uname().machine}-linux"), home][0]
    return [f"{top}/include", f"{top}/include/cccl"]


def _for_cpu(toolchain: Toolchain, cache: Cache) -> Toolchain:
    """Give a cross compiler its own CPU's CUDA libraries, in place of this machine's."""
    if not cross.is_cross(cpu := toolchain.cpu):
        return toolchain
    folders = cross.library_dirs(cache, cpu, toolchain.cuda, toolchain.library_dirs)
    if toolchain.platform and not cross.has_runtime(folders):
        return toolchain._replace(problem=f"it has no CUDA runtime for {cpu}")
    return toolchain._replace(library_dirs=tuple(folders))


def _with_python_packages(toolchain: Toolchain) -> Toolchain:
    """Add the headers and libraries of NVIDIA's optional wheels, tvm-ffi and Python itself."""
    headers = dict(toolchain.headers)
    libraries = list(toolchain.library_dirs)
    ffi = None
    if toolchain.compiler == "nvcc":
        for folder in toolkits.wheel_folders():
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
        if toolchain.cxx and (toolchain.cxx.sysroot or cross.is_cross(toolchain.cxx.cpu)):
            headers |= cross.python_config(headers["python"], toolchain.cxx.cpu)
    toolchain = toolchain._replace(headers=headers, environment=dict(toolchain.environment))
    return toolchain._replace(
        library_dirs=tuple(dict.fromkeys(filter(os.path.isdir, libraries))),
        components=tuple(c.extra for c in COMPONENTS if toolchain.find_header(c.header)),
        tvm_ffi=ffi,
        cpu=toolchain.cxx.cpu if toolchain.cxx else os.uname().machine,
    )
