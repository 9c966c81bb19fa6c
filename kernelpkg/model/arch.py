"""GPU archs and CUDA versions: how people spell them, and which binary runs where."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelpkg.errors import InputError

# Tegra parts share no binaries with other GPUs. CUDA 12 numbers Thor 10.1, CUDA 13 11.0.
_TEGRA = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)}
_FIRST_MAJOR = {"": 5, "a": 9, "f": 10}
_DRIVER_FLOORS = {11: 450, 12: 525, 13: 580}


class Arch(NamedTuple):
    """A compute capability, with the suffix ("", "a" or "f") that a binary is built for."""

    major: int
    minor: int
    suffix: str = ""

    def __str__(self) -> str:
        return f"sm_{self.major}{self.minor}{self.suffix}"

    @property
    def capability(self) -> tuple[int, int]:
        return self.major, self.minor

    def runs_on(self, gpu: "Arch") -> bool:
        """Return True if a binary for this arch runs on `gpu`. The GPU's suffix is ignored."""
        if self.suffix == "a" or self.capability in _TEGRA or gpu.capability in _TEGRA:
            return self.capability == gpu.capability
        return self.major == gpu.major and self.minor <= gpu.minor

    @property
    def preference(self) -> tuple[int, int]:
        """Return a sort key, best first: the nearest minor, and then a, f, no suffix."""
        return -self.minor, ("a", "f", "").index(self.suffix)

    def best_of(self, archs: Iterable["Arch"]) -> "Arch | None":
        """Return the best of `archs` that runs on this GPU, or None."""
        runnable = (arch for arch in archs if arch.runs_on(self))
        return min(runnable, key=lambda arch: arch.preference, default=None)


class Cuda(NamedTuple):
    """A CUDA release. The patch level never decides what runs, so it is not kept."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @property
    def driver_floor(self) -> int | None:
        return _DRIVER_FLOORS.get(self.major)


def parse_arch(text: str) -> Arch:
    """Read `9.0a`, `90a`, `sm90a`, `SM_90a` or `compute_90a`."""
    match = re.fullmatch(
        r"(?:(?:sm|compute)[_-]?)?([0-9]{1,2})\.?([0-9])([af]?)(?:\+ptx)?", text.strip().lower()
    )
    if match and int(match[1]) >= _FIRST_MAJOR[match[3]]:
        return Arch(int(match[1]), int(match[2]), match[3])
    raise InputError(
        f"unknown GPU arch {text!r}",
        "write a compute capability such as 8.0, sm_90a or sm_100f; "
        "the suffix a exists from 9.0 on, and f from 10.0",
    )


def parse_cuda(text: str) -> Cuda:
    """Read `13.0`, `13`, `13.0.88` or `cu130`."""
    match = re.fullmatch(
        r"(?:cuda[ _-]?|cu|v)?([1-9][0-9])(?:([0-9])|\.([0-9]{1,2})(?:\.[0-9]+)*)?",
        text.strip().lower(),
    )
    if not match:
        raise InputError(f"unknown CUDA version {text!r}", "write one such as 12.8, 13.0 or cu130")
    return Cuda(int(match[1]), int(match[2] or match[3] or 0))


def parse_archs(texts: Iterable[str]) -> tuple[Arch, ...]:
    """Read lists that are split by spaces, commas or semicolons, dropping repeats."""
    return tuple(dict.fromkeys(map(parse_arch, _words(texts))))


def ptx_error(texts: Iterable[str]) -> InputError | None:
    """Return an error if an arch is spelt like `9.0+PTX`, asking for code that newer GPUs run."""
    for word in _words(texts):
        if word.lower().endswith("+ptx"):
            return InputError(
                f"{word} asks for PTX, and no bundle serves a newer GPU by PTX",
                f"write {word[:-4]}, and list each newer arch too",
            )
    return None


def parse_cudas(texts: Iterable[str]) -> tuple[Cuda, ...]:
    return tuple(dict.fromkeys(map(parse_cuda, _words(texts))))


def _words(texts: Iterable[str]) -> list[str]:
    return [word for text in texts for word in re.split(r"[\s,;]+", text) if word]
