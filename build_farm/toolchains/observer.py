"""See which files the compilers open, by a small library that is preloaded into them.

The tools' own dependency output would not do: it leaves out what they looked for and missed, and
ptxas has none. A preloaded library sees both, and needs no ptrace, which containers often forbid.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from kernelpkg.sources.hashing import Stamp

SOURCE = str(Path(__file__).with_suffix(".c"))

_libc = ctypes.CDLL(None, use_errno=True)


class Opened(NamedTuple):
    """A tool's attempt to read `path`. `stamp` is that of the file it got, or None for no file."""

    tool: str
    path: str
    stamp: Stamp | None


@contextmanager
def observing(library: bytes, opened: list[Opened]) -> Iterator[dict[str, str]]:
    """Yield the variables that make a program report. Afterwards, add its reports to `opened`."""
    if not library:  # NVRTC has none
        yield {}
        return
    with _in_memory(library) as preloaded, _in_memory(b"") as report:
        yield {
            "LD_PRELOAD": f"{preloaded} {os.environ.get('LD_PRELOAD', '')}".strip(),
            "KERNELPKG_OBSERVED": str(report),
            "CCACHE_DISABLE": "1",  # on a hit in its cache, no compiler would run
        }
        fields = os.fsdecode(report.read_bytes()).split("\0")
    for tool, stamp, path in dict.fromkeys(zip(*[iter(fields)] * 3, strict=False)):
        if stamp:
            size, inode, modified, changed = map(int, stamp.split())
        opened.append(Opened(tool, path, (size, inode, modified, changed) if stamp else None))


@contextmanager
def _in_memory(content: bytes) -> Iterator[Path]:
    """Yield the path of a file in memory. The cache may be noexec, or have a space in its path."""
    descriptor = _libc.memfd_create(b"kernelpkg", 1)  # MFD_CLOEXEC; conda's `os` lacks the call
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        file.write(content)
        file.flush()
        yield Path(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}")
