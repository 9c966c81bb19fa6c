"""What a bundle is built for, what a machine offers, and whether the two agree."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from kernelpkg.model.arch import Arch, Cuda

# A requirement is met by an equal or newer version, or else only by an equal value.
_AT_LEAST = frozenset({"glibc", "glibcxx", "cxxabi", "tvm-ffi"})
# A fact of another machine, which meets any requirement here. That machine checks it itself.
UNKNOWN = "<unknown>"


class Target(NamedTuple):
    """What a bundle is built for. A `files` bundle may have no arch and no CUDA version."""

    arch: Arch | None = None
    cuda: Cuda | None = None

    def __str__(self) -> str:
        arch = str(self.arch or "any")
        return f"{arch} cu{self.cuda}" if self.cuda else arch


class Host(NamedTuple):
    """One GPU and its machine's software, probed or declared.

    `fact(name)` gives the host's value for a requirement, or None. It is lazy, to keep hits fast.
    """

    arch: Arch
    cuda: Cuda | None = None
    driver: str | None = None
    driver_cuda: Cuda | None = None
    fact: Callable[[str], str | None] = lambda _name: None

    def __str__(self) -> str:
        text = str(self.arch)
        if self.cuda:
            text += f", CUDA {self.cuda}"
        return f"{text}, driver {self.driver}" if self.driver else text

    @property
    def runtime_major(self) -> int | None:
        """Return the major version of this process's CUDA runtime, or None if it has none."""
        if self.cuda:
            return self.cuda.major
        found = self.fact("cuda")
        return int(found.split(".")[0]) if found else None


def why_not(kind: str, target: Target, requires: Mapping[str, str], host: Host) -> str | None:
    """Return why a bundle cannot be used on `host`, or None if it can."""
    if target.arch and not target.arch.runs_on(host.arch):
        return f"{target.arch} does not run on a {host.arch.major}.{host.arch.minor} GPU"
    if target.cuda and (reason := why_not_cuda(kind, target.cuda, host)):
        return reason
    for name, needed in requires.items():
        found = host.fact(name)
        if found is UNKNOWN:
            continue
        if name in _AT_LEAST:
            if found is None or _is_older(found, needed):
                return f"needs {name} {needed} or newer, and this host has {found or 'none'}"
        elif name == "cpu-flags":
            if lacking := sorted(set(needed.split()) - set((found or "").split())):
                return f"needs a CPU with {', '.join(lacking)}"
        elif found != needed:
            return f"needs {name} {needed}, and this host has {found or 'none'}"
    return None


def why_not_cuda(kind: str, cuda: Cuda, host: Host) -> str | None:
    """Return why a bundle of this kind, built with `cuda`, cannot run on `host`, or None."""
    if host.driver_cuda and cuda.major > host.driver_cuda.major:
        needed = f"driver {cuda.driver_floor} or newer" if cuda.driver_floor else "a newer driver"
        return f"CUDA {cuda} needs {needed}, and this host has {host.driver}"
    if kind in ("library", "torch"):
        if host.runtime_major not in (None, cuda.major):
            return f"needs the CUDA {cuda.major} runtime, and this host uses {host.runtime_major}"
    elif host.cuda and cuda.major > host.cuda.major:
        return f"CUDA {cuda} is newer than this host's CUDA {host.cuda}"
    return None


def _is_older(found: str, needed: str) -> bool:
    """Return True if `found` comes before `needed`, as 1.0rc1, 1.0 and 1.0.post1 do in turn."""
    if version_tuple(found) != version_tuple(needed) or found == needed:
        return version_tuple(found) < version_tuple(needed)
    from packaging.version import InvalidVersion, Version  # too slow an import for every hit

    try:
        return Version(Version(found).public) < Version(Version(needed).public)
    except InvalidVersion:
        return True


def version_tuple(text: str) -> tuple[int, ...]:
    """Return a version's leading numbers, without trailing zeros: `2.36.0rc1` is (2, 36)."""
    release = re.match(r"[0-9]{1,9}(?:\.[0-9]{1,9})*", text)
    numbers = [int(part) for part in release[0].split(".")] if release else []
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return tuple(numbers)
