"""Share work among forks of this process. Threads would wait for the interpreter's lock."""

import ctypes
import os
import pickle
import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_PROCESSES = 8
_PR_SET_PDEATHSIG = 1

prctl = ctypes.CDLL(None).prctl


def in_shares(call: Callable[[Sequence[T]], R], items: Sequence[T], least: int) -> list[R]:
    """Return `call(share)` for consecutive shares of `items`, of at least `least` items each.

    `call` must take no lock, and must be safe to repeat: this process does the share of any fork
    that fails, and so raises that share's error.
    """
    count = max(1, min(len(items) // least, len(os.sched_getaffinity(0)), _MOST_PROCESSES))
    shares = [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]
    with ExitStack() as cleanup:
        others = [_fork(call, share, cleanup) for share in shares[1:]]
        return [call(shares[0]), *(result() for result in others)]


def _fork(call: Callable[[T], R], share: T, cleanup: ExitStack) -> Callable[[], R]:
    """Start `call(share)`, and return a function that waits for its result."""
    parent = os.getpid()
    reading, writing = os.pipe()
    source = cleanup.enter_context(open(reading, "rb"))  # noqa: SIM115
    with open(writing, "wb") as sink, suppress(OSError):
        if not (pid := os.fork()):
            try:
                die_with(parent)
                pickle.dump(call(share), sink)
                sink.flush()
            finally:
                os._exit(0)
        cleanup.callback(end_fork, pid)

    def result() -> R:
        try:
            found: R = pickle.load(source)
        except (EOFError, pickle.UnpicklingError):
            return call(share)
        return found

    return result


def die_with(parent: int) -> None:
    """Have this new process killed when the thread that forked it ends, or now if it has."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def end_fork(pid: int) -> None:
    """Kill and reap a child, unless it has been reaped already: its id may then be another's."""
    with suppress(ChildProcessError, ProcessLookupError):
        if not os.waitpid(pid, os.WNOHANG)[0]:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
