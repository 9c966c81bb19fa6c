"""A second process beside the command, for the two things that its parent cannot do.

It tells a signal that was sent to the parent alone, which must be passed on, from one that was
sent to the whole process group or cgroup, which the command has had already. Only the second kind
reaches the witness too. And it outlives a parent that is killed, to kill the command's processes.
"""

import os
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path

from kernelpkg.capture.forks import end_fork
from kernelpkg.capture.processes import started_under, status_fields

_NAME = b"signal-witness"
_GRACE = 0.02  # seconds between the signals of a sender that goes through a list of processes
_STALE = 1.0  # a signal that the parent has not asked about for this long was not meant for it
_PATIENCE = 2.0
_ARGUMENTS = slice(45, 47)  # the fields of /proc/PID/stat that locate the command line


class Witness:
    """Make one while every signal is blocked. If it cannot start, or dies, it has seen nothing."""

    def __init__(self, command: int, journal: str | None) -> None:
        self._pid = 0
        with suppress(OSError):
            self._line, theirs = socket.socketpair()
            self._line.settimeout(_PATIENCE)
            with theirs:
                self._pid = os.fork()
                if not self._pid:
                    try:
                        _serve(theirs, command, journal)
                    finally:
                        os._exit(0)

    def has_seen(self, number: int) -> bool:
        """Return True if this signal has reached the witness too."""
        if self._pid:
            with suppress(OSError):
                self._line.send(bytes([number]))
                return self._line.recv(1) == b"\1"
        self.dismiss()
        return False

    def dismiss(self) -> None:
        """End the witness, and leave the command's processes as they are."""
        if self._pid:
            end_fork(self._pid)
            self._pid = 0
            self._line.close()


def _serve(line: socket.socket, command: int, journal: str | None) -> None:
    os.closerange(0, line.fileno())
    os.closerange(line.fileno() + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    _rename()
    with suppress(ConnectionError):
        _answer(line)
    with suppress(OSError):
        os.kill(command, signal.SIGKILL)  # the kernel does not, if the command has changed its user
    killed: set[int] = set()
    while journal and (found := started_under(journal) - killed):
        killed |= found
        for pid in found:
            with suppress(OSError):
                if os.getsid(pid) == os.getsid(0) and pid != os.getpid():  # and not a daemon
                    os.kill(pid, signal.SIGKILL)


def _answer(line: socket.socket) -> None:
    """Answer the parent's questions until it has died."""
    waiting: set[signal.Signals] = set()
    while True:
        if select.select([line], [], [], _STALE)[0]:
            if not (question := line.recv(1)):
                return
            waiting -= set(question)
            line.send(bytes([bool(signal.sigtimedwait(question, _GRACE))]))
        else:
            while signal.sigtimedwait(waiting, 0):
                pass
            waiting = signal.sigpending()


def _rename() -> None:
    """Take another name than the parent's, or `pkill kernelpkg` would pass for a group signal."""
    with suppress(OSError, ValueError):
        Path("/proc/self/comm").write_bytes(_NAME)
        start, end = map(int, status_fields()[_ARGUMENTS])
        with open("/proc/self/mem", "wb", buffering=0) as memory:
            memory.seek(start)
            memory.write(_NAME[: end - start - 1].ljust(end - start, b"\0"))
