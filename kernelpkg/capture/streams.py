"""Share the standard streams and other descriptors with a command, without affecting it."""

import io
import os
import select
import sys
from contextlib import suppress
from typing import Any

from kernelpkg.files import list_folder

STDIN, STDOUT, STDERR = 0, 1, 2

_PATIENCE = 2.0  # seconds to wait for a reader of stderr


class _Lossy(io.RawIOBase):
    """A stderr that drops what it cannot write, as to a full disk or a pipe that nobody reads.

    It does not count as a terminal, so no progress bar is drawn over the command's output.
    """

    patience = _PATIENCE

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        with suppress(OSError):
            if select.select([], [STDERR], [], self.patience)[1]:
                return os.write(STDERR, data[: select.PIPE_BUF])
            self.patience = 0
        return len(data)


def protect() -> None:
    """Make this process's own messages unable to fail, to block or to end up in another file."""
    for descriptor in (STDIN, STDOUT, STDERR):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, os.O_RDWR)  # it takes the number, and the command inherits nothing
    encoding = sys.stderr.encoding if sys.stderr else None
    buffer = io.BufferedWriter(_Lossy())
    sys.stderr = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)


def inherited() -> list[int]:
    """Return the descriptors that this process was started with, which a child inherits too."""
    found = []
    for descriptor in map(int, list_folder("/proc/self/fd")):
        with suppress(OSError):
            found += [descriptor] * os.get_inheritable(descriptor)
    return found


def release(descriptors: set[int]) -> None:
    """Let go of these descriptors, so that a pipe's other end sees the command close its own."""
    with suppress(OSError), open(os.devnull, "rb+") as null:
        for descriptor in descriptors:
            os.dup2(null.fileno(), descriptor, inheritable=False)
