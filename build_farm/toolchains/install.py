"""Install compilers into the cache, from NVIDIA's wheels or from conda-forge."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from build_farm.toolchains import cross
from build_farm.toolchains.components import COMPONENTS, Component
from build_farm.toolchains.cross import INSTALLED
from build_farm.toolchains.find import find_toolchains, homes_in
from build_farm.toolchains.inspect import Inspector, run_program
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.locks import exclusive
from kernelpkg.cache.scratch import discard, scratch
from kernelpkg.errors import HostError
from kernelpkg.files import make_folder, share, write_atomically
from kernelpkg.model.arch import Cuda
from kernelpkg.model.platform import Platform
from kernelpkg.settings import Settings

_FIRST_WHEEL_WITH_NVCC = 13
_WHEELS = ("nvcc", "cccl", "cudart", "nvrtc")
_CONDA_PACKAGES = (
    "cuda-nvcc-tools",
    "cuda-nvcc-impl",
    "cuda-cudart-dev",
    "cuda-cccl",
    "cuda-nvrtc",
)
_CONDAS = ("micromamba", "mamba", "conda")
_CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
_USUAL_GLIBC = "2.28"  # that of torch's wheels
_GXX_SINCE = {Cuda(12, 8): "14", Cuda(12, 4): "13", Cuda(0, 0): "11"}  # one that nvcc supports
_WHEEL_TAGS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 40)))


def install_toolkit(
    cuda: Cuda, extras: Sequence[str], cache: Cache, settings: Settings
) -> list[Toolchain]:
    """Install a release with `extras`, unless it is there already. Return its compilers."""
    home = cache.folder(INSTALLED) / str(cuda)
    with exclusive(cache, ["toolchain", str(cuda)], f"installing CUDA {cuda}"):
        present = _within(home, cache)
        had = {name for toolchain in present for name in toolchain.components}
        if any(t.compiler == "nvcc" and not t.problem for t in present) and had >= set(extras):
            return present
        components = [c for c in COMPONENTS if c.extra in extras or _holds(home, c)]
        with _replacing(home, f"CUDA {cuda}", cache, settings) as staged:
            _fetch(cuda, components, staged)
            _check(cuda, staged)
    return _within(home, cache)


def install_for_platform(
    cuda: Cuda, extras: Sequence[str], platform: Platform, cache: Cache, settings: Settings
) -> list[Toolchain]:
    """Install what this machine lacks to build libraries for `platform`. Return the compilers."""

    def compilers(wanted: Platform) -> list[Toolchain]:
        found = find_toolchains(cache, wanted)
        return [t for t in found if t.compiler == "nvcc" and t.version and t.cuda == cuda]

    if not any(not t.problem and set(t.components) >= set(extras) for t in compilers(Platform())):
        install_toolkit(cuda, extras, cache, settings)
    cpu = cross.cpu_of(platform)
    with exclusive(cache, ["toolchain", cpu], f"installing a toolchain for {cpu}"):
        if not any(toolchain.cxx or toolchain.refuses_cxx for toolchain in compilers(platform)):
            _install_gxx(cuda, platform, cache, settings)
        if cross.is_cross(cpu):
            _install_libraries(cuda, extras, cpu, cache, settings)
    found = compilers(platform)
    if usable := [toolchain for toolchain in found if not toolchain.problem]:
        return usable
    reasons = "".join(f"\n  {t} at {t.path}: {t.problem}" for t in found)
    hint = "unset CXX" if any(t.refuses_cxx for t in found) else "try another release"
    raise HostError(f"CUDA {cuda} cannot build for {platform}:{reasons}", hint)


def _install_gxx(cuda: Cuda, platform: Platform, cache: Cache, settings: Settings) -> None:
    cpu, glibc = cross.cpu_of(platform), platform.glibc or _USUAL_GLIBC
    gxx = next(version for first, version in _GXX_SINCE.items() if cuda >= first)
    what, suffix = f"g++ {gxx} for {Platform(cpu, glibc)}", _CONDA_PLATFORMS[cpu]
    packages = f"gxx_impl_{suffix}={gxx}", f"sysroot_{suffix}<={glibc}"
    other = "" if platform.glibc else f", or Debian's g++-{cpu.replace('_', '-')}-linux-gnu"
    home = cache.folder(INSTALLED) / cpu / f"gxx-{gxx}-glibc-{glibc}"
    with _replacing(home, what, cache, settings) as staged:
        _download(what, _conda(what, f"install micromamba{other}", packages, staged), staged)
        _remove_rpath(staged)


def _remove_rpath(prefix: Path) -> None:
    """Stop conda's g++ from linking with `prefix` as an rpath. It splits that path at a space."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        text = specs.read_bytes().replace(b"-rpath %s/lib" % os.fsencode(prefix), b"")
        write_atomically(specs, text)


def _install_libraries(
    cuda: Cuda, extras: Sequence[str], cpu: str, cache: Cache, settings: Settings
) -> None:
    home = cache.folder(INSTALLED) / cpu / f"cuda-{cuda}"
    had = {component.extra for component in COMPONENTS if _holds(home, component)}
    if cross.has_runtime(cross.library_dirs(cache, cpu, cuda, ())) and had >= set(extras):
        return
    wheels = ",".join(sorted({"cudart", "nvrtc", *had, *extras}))
    what, pip = f"CUDA {cuda}'s libraries for {cpu}", _pip(allow_uv=False)
    tags = (f"--platform={tag}_{cpu}" for tag in _WHEEL_TAGS)
    with _replacing(home, what, cache, settings) as staged:
        options = "--target", str(staged), "--only-binary", ":all:", *tags
        _download(what, [*pip, "install", *options, f"cuda-toolkit[{wheels}]=={cuda}.*"], staged)


@contextmanager
def _replacing(home: Path, what: str, cache: Cache, settings: Settings) -> Iterator[Path]:
    """Yield a path to download into. Afterwards, move it to `home`."""
    if settings.offline:
        raise HostError(f"{what} must be downloaded, and KERNELPKG_OFFLINE is set", "unset it")
    with scratch(cache) as work:
        yield (staged := work / "toolkit")
        discard(cache.writable, home)
        make_folder(home.parent)
        staged.rename(home)


def _fetch(cuda: Cuda, components: Sequence[Component], staged: Path) -> None:
    if cuda.major >= _FIRST_WHEEL_WITH_NVCC:
        wheels = ",".join(dict.fromkeys([*_WHEELS, *(c.extra for c in components)]))
        # cuda-toolkit pins only the extras that are named, so name nvcc's dependencies too.
        pins = [f"cuda-toolkit[{wheels},crt,nvvm]=={cuda}.*"]
        command = [*_pip(), "install", "--target", str(staged), "--only-binary", ":all:", *pins]
    else:
        packages = [f"cuda-version={cuda}", *_CONDA_PACKAGES, *(c.conda for c in components)]
        hint = (
            "install micromamba; for cubin modules alone, "
            f"`pip install 'cuda-toolkit[nvrtc,cudart]=={cuda}.*'` is enough"
        )
        command = _conda(f"nvcc {cuda}", hint, packages, staged)
    _download(f"CUDA {cuda}", command, staged)


def _download(what: str, command: Sequence[str], staged: Path) -> None:
    log.info(f"installing {what} with {os.path.basename(command[0])}")
    status, output = run_program(command, os.environ | {"TMPDIR": str(staged.parent)})
    if status:
        last = output.strip().splitlines()[-4:]
        raise HostError(
            f"cannot install {what}:" + "".join(f"\n  {line[:300]}" for line in last),
            "check that this release exists, and that the package index can be reached",
        )
    for folder, _, files in os.walk(staged):
        for path in (folder, *(f"{folder}/{name}" for name in files)):
            if not os.path.islink(path):
                share(path)


def _check(cuda: Cuda, staged: Path) -> None:
    """Raise if the toolkit is unusable. A missing g++ is allowed, since NVRTC needs none."""
    paths = [path for home in homes_in(staged) if os.path.exists(path := f"{home}/bin/nvcc")]
    found = Inspector(None).nvcc(paths[0], "installed") if paths else None
    problem = found.problem if found else "it has no nvcc"
    if problem and not (found and found.lacks_gxx):
        raise HostError(f"the downloaded CUDA {cuda} is unusable: {problem}", "try another release")


def _within(home: Path, cache: Cache) -> list[Toolchain]:
    return [t for t in find_toolchains(cache) if Path(t.path).is_relative_to(home)]


def _holds(home: Path, component: Component) -> bool:
    patterns = ("nvidia/*/include", "targets/*/include")
    return any(any(home.glob(f"{pattern}/{component.header}")) for pattern in patterns)


def _pip(allow_uv: bool = True) -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    if allow_uv and (uv := shutil.which("uv")):
        return [uv, "pip"]
    raise HostError("this Python has no pip", "run `python -m ensurepip`")


def _conda(what: str, hint: str, packages: Sequence[str], prefix: Path) -> list[str]:
    """Return the command that installs conda-forge's `packages` into a new `prefix`."""
    if not (program := next(filter(None, map(shutil.which, _CONDAS)), None)):
        problem = f"{what} comes from conda-forge, and none of {', '.join(_CONDAS)} is on PATH"
        raise HostError(problem, hint)
    channel = "--override-channels", "--channel", "conda-forge"
    return [program, "create", "--yes", "--prefix", str(prefix), *channel, *packages]
