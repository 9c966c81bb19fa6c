"""Describe a CUDA compiler with its g++ and headers, and choose among several."""

import os
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.errors import BuildError
from kernelpkg.model import codec
from kernelpkg.model.arch import Arch, Cuda, parse_cuda
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host, why_not_cuda
from kernelpkg.model.platform import Platform

# Only for messages. Each compiler is asked which archs it supports.
_FIRST_RELEASE = {(9, 0): "12.0", (10, 0): "12.8", (10, 1): "12.8", (12, 0): "12.8"}
_FIRST_RELEASE |= {(10, 3): "12.9", (12, 1): "12.9", (11, 0): "13.0", (10, 7): "13.4"}
_FIRST_WITH_FAMILIES = Cuda(12, 9)
_LAST_OF_12 = Cuda(12, 9)
_USUAL = Cuda(13, 0)


class HostCompiler(NamedTuple):
    path: str
    version: str
    include_dirs: tuple[str, ...]
    library_dirs: tuple[str, ...]
    cpu: str  # that it compiles for
    fingerprint: str  # differs between two builds or wrappers of one version
    glibc: str | None = None  # the release of its headers and libraries
    sysroot: str | None = None


class Toolchain(NamedTuple):
    """nvcc or NVRTC. `headers` maps a name that every machine shares to a folder on this one."""

    compiler: str  # "nvcc" or "nvrtc"
    path: str
    origin: str
    version: str = ""
    problem: str | None = None  # why it cannot be used at all
    archs: frozenset[Arch] = frozenset()
    cxx: HostCompiler | None = None
    headers: Mapping[str, str] = MappingProxyType({})
    library_dirs: tuple[str, ...] = ()
    program_dirs: tuple[str, ...] = ()
    environment: Mapping[str, str] = MappingProxyType({})
    takes_seed: bool = False
    components: tuple[str, ...] = ()  # the optional libraries whose headers it has
    tvm_ffi: str | None = None
    cpu: str = ""
    lacks_gxx: bool = False  # the problem is that no g++ suits it
    refuses_cxx: bool = False  # the problem is that the g++ in CXX cannot be used
    # Marks of this machine's programs, which tell a wrapper or a replacement from the original.
    nvcc_mark: str = ""
    device_mark: str = ""  # of cicc and ptxas
    ptxas: str = ""  # its whole version
    observer: bytes = b""  # `observer.c`, compiled for this machine
    nvcc_flags: tuple[str, ...] = ()  # what nvcc needs to work with this g++
    platform: Platform = Platform()  # that it was looked for with
    is_portable: bool = False  # its libraries must not need its own libstdc++ on the host

    def __str__(self) -> str:
        return f"{self.compiler} {self.version}".strip()

    @property
    def cuda(self) -> Cuda:
        return parse_cuda(self.version)

    @property
    def versions(self) -> Json:
        """The compilers' versions, as a bundle records them."""
        found: Json = {self.compiler: self.version}
        if self.cxx:
            found["g++"] = self.cxx.version
            found |= {"glibc": self.cxx.glibc} if self.is_portable else {}
        return found

    @property
    def compilers_id(self) -> str:
        """A hash of the compilers, which with their commands and input decide the output."""
        gxx = self.cxx and self.cxx.fingerprint
        return codec.digest_of([self.versions, self.cpu, self.ptxas, gxx])

    @property
    def identity(self) -> str:
        """A hash that is equal for toolchains that can share a build, wherever installed."""
        return codec.digest_of([self.compilers_id, self.components, self.tvm_ffi])

    @property
    def system_dirs(self) -> tuple[str, ...]:
        return self.cxx.include_dirs if self.cxx else ()

    def find_header(self, name: str) -> str | None:
        paths = (f"{folder}/{name}" for folder in (*self.headers.values(), *self.system_dirs))
        return next(filter(os.path.isfile, paths), None)


class Need(NamedTuple):
    """What a toolchain must build, with either an exact `cuda` or any that `host` can run."""

    kind: str = "cubin"
    arch: Arch | None = None
    cuda: Cuda | None = None
    host: Host | None = None
    platform: Platform = Platform()


def why_not(toolchain: Toolchain, need: Need) -> str | None:
    if toolchain.problem:
        return toolchain.problem
    if need.cuda and toolchain.cuda != need.cuda:
        return f"it is not CUDA {need.cuda}"
    if need.kind == "library" and toolchain.compiler == "nvrtc":
        return "NVRTC cannot build a library"
    if need.arch and need.arch not in toolchain.archs:
        return f"it cannot build for {need.arch}"
    return need.host and why_not_cuda(need.kind, toolchain.cuda, need.host)


def choose(toolchains: Sequence[Toolchain], need: Need) -> Toolchain:
    """Return the best usable one: prefer nvcc, then CUDA_HOME's, then the host's own release."""

    def rank(toolchain: Toolchain) -> tuple[bool, ...]:
        is_hosts = need.host is not None and toolchain.cuda == need.host.cuda
        return toolchain.compiler != "nvcc", toolchain.origin != "CUDA_HOME", not is_hosts

    if usable := [toolchain for toolchain in toolchains if why_not(toolchain, need) is None]:
        return min(usable, key=rank)
    raise _none_fits(toolchains, need)


def install_command(cuda: Cuda, platform: Platform) -> str:
    return " ".join(["kernelpkg toolchain install", str(cuda), *platform.flags])


def first_release(arch: Arch) -> Cuda | None:
    if arch.capability not in _FIRST_RELEASE:
        return None
    first = parse_cuda(_FIRST_RELEASE[arch.capability])
    return max(first, _FIRST_WITH_FAMILIES) if arch.suffix == "f" else first


def _none_fits(toolchains: Sequence[Toolchain], need: Need) -> BuildError:
    wanted = f"no CUDA {need.cuda} compiler" if need.cuda else "no CUDA compiler"
    message = f"{wanted} can build a {need.kind} for {need.host or need.arch}"
    if platform := need.platform:
        message += f" on {platform}"
    first = first_release(need.arch) if need.arch else None
    too_old = first and any(not t.problem and t.cuda < first for t in toolchains)
    if first and (need.cuda < first if need.cuda else too_old):
        message += f"; {need.arch} needs CUDA {first} or newer"
    reasons = [f"\n  {t} at {t.path}: {why_not(t, need)}" for t in toolchains]
    advised = _advised(need, first, toolchains)
    hint = f"run `{install_command(advised, platform)}`"
    for present in (t for t in toolchains if not t.problem and t.cuda == advised):
        if need.arch and need.arch not in present.archs:
            known = " ".join(map(str, sorted(present.archs)))
            hint = f"check the arch: CUDA {advised} supports {known}"
    if any(t.refuses_cxx for t in toolchains):
        suited = f" for {platform}" if platform else ""
        hint = f"set CXX to the path of a g++{suited} that nvcc supports, or unset it"
        return BuildError(message + "".join(reasons), hint)
    if platform:
        return BuildError(message + ("".join(reasons) or ": none was found"), hint)
    if any(t.lacks_gxx for t in toolchains):
        hint = f"install a g++ that nvcc supports, or {hint}"
    return BuildError(
        message + ("".join(reasons) or ": none was found"), f"{hint}, or set CUDA_HOME to a toolkit"
    )


def _advised(need: Need, first: Cuda | None, toolchains: Iterable[Toolchain]) -> Cuda:
    host = need.host
    ceiling = host and (host.cuda or host.driver_cuda)
    present = (t.cuda for t in toolchains if t.platform and t.version)  # it lacks only a part
    release = need.cuda or (host and host.cuda) or next(present, _USUAL)
    if not need.cuda and host and why_not_cuda(need.kind, release, host):
        release = min(ceiling or _LAST_OF_12, _LAST_OF_12)
    oldest = [min(t.archs) for t in toolchains if t.archs and t.cuda >= release]
    if need.arch and oldest and need.arch < min(oldest):
        return _LAST_OF_12  # CUDA 13 dropped the GPUs before Turing
    return max(release, first or release)
