"""The CPU and the glibc that a library is built for."""

import re
from typing import NamedTuple

from kernelpkg.errors import InputError

_CPUS = {
    **dict.fromkeys(("x86_64", "amd64", "x64"), "x86_64"),
    **dict.fromkeys(("aarch64", "arm64", "sbsa"), "aarch64"),
}


class Platform(NamedTuple):
    """What `--cpu` and `--glibc` ask for. With neither, the default g++ decides."""

    cpu: str | None = None
    glibc: str | None = None  # the oldest that must load the library

    def __bool__(self) -> bool:
        return any(self)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.cpu, self.glibc and f"glibc {self.glibc}")))

    @property
    def flags(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self._asdict().items() if value]


DEFAULT_PLATFORM = Platform()


def parse_cpu(text: str) -> str:
    """Return a CPU's name as `uname -m` spells it. Docker's and NVIDIA's spellings work too."""
    name = text.strip().lower().removeprefix("linux/").replace("-", "_")
    if name not in _CPUS:
        raise InputError(f"{text!r} is not a CPU", "write x86_64 or aarch64")
    return _CPUS[name]


def parse_glibc(text: str) -> str:
    if not (match := re.fullmatch(r"2[._]([1-9][0-9])", text.strip())):
        raise InputError(f"{text!r} is not a release of glibc", "write one such as 2.28")
    return f"2.{match[1]}"
