"""Install a CUDA toolkit into the cache, from NVIDIA's wheels or from conda-forge."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from build_farm.toolchains.components import COMPONENTS, Component
from build_farm.toolchains.find import INSTALLED, find_toolchains, homes_in
from build_farm.toolchains.inspect import Inspector, run_program
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.locks import exclusive
from kernelpkg.cache.scratch import discard, scratch
from kernelpkg.errors import HostError
from kernelpkg.files import share
from kernelpkg.model.arch import Cuda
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
        if settings.offline:
            raise HostError(
                f"CUDA {cuda} must be downloaded, and KERNELPKG_OFFLINE is set", "unset it"
            )
        components = [c for c in COMPONENTS if c.extra in extras or _holds(home, c)]
        with scratch(cache) as work:
            staged = work / "toolkit"
            _fetch(cuda, components, staged)
            _check(cuda, staged)
            discard(cache.writable, home)
            staged.rename(home)
    return _within(home, cache)


def _fetch(cuda: Cuda, components: Sequence[Component], staged: Path) -> None:
    if cuda.major >= _FIRST_WHEEL_WITH_NVCC:
        wheels = ",".join(dict.fromkeys([*_WHEELS, *(c.extra for c in components)]))
        # cuda-toolkit pins only the extras that are named, so name nvcc's dependencies too.
        pins = [f"cuda-toolkit[{wheels},crt,nvvm]=={cuda}.*"]
        command = [*_pip(), "install", "--target", str(staged), "--only-binary", ":all:", *pins]
    else:
        packages = [f"cuda-version={cuda}", *_CONDA_PACKAGES, *(c.conda for c in components)]
        channel = ["--override-channels", "--channel", "conda-forge"]
        command = [_conda(cuda), "create", "--yes", "--prefix", str(staged), *channel, *packages]
    log.info(f"installing CUDA {cuda} with {os.path.basename(command[0])}")
    status, output = run_program(command, os.environ | {"TMPDIR": str(staged.parent)})
    if status:
        last = output.strip().splitlines()[-4:]
        raise HostError(
            f"cannot install CUDA {cuda}:" + "".join(f"\n  {line[:300]}" for line in last),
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


def _pip() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    if uv := shutil.which("uv"):
        return [uv, "pip"]
    raise HostError("neither pip nor uv is installed", "run `python -m ensurepip`")


def _conda(cuda: Cuda) -> str:
    if program := next(filter(None, map(shutil.which, _CONDAS)), None):
        return program
    raise HostError(
        f"nvcc {cuda} comes from conda-forge, and none of {', '.join(_CONDAS)} is on PATH",
        "install micromamba; for cubin modules alone, "
        f"`pip install 'cuda-toolkit[nvrtc,cudart]=={cuda}.*'` is enough",
    )
