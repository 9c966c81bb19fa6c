"""Tell a slow process from a stopped or dead one, on this machine or on another.

A live process keeps changing a file. Whoever reads the file times its silence by their own clock,
so no two clocks have to agree.
"""

import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelpkg.cache.scratch import is_gone, process_id


def sign(path: Path, pid: int | None = None, flags: int = os.O_CREAT, beat: int = 0) -> None:
    """Write the process's id and machine into `path`, which is opened with `flags`."""
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    try:  # padded, not truncated, so that a reader never finds it empty
        os.write(descriptor, os.fsencode(f"{process_id(pid)} {os.uname().nodename}\n{beat:<20}"))
    finally:
        os.close(descriptor)


@contextmanager
def beating(path: Path, patience: float) -> Iterator[None]:
    """Change `path` regularly while the block runs."""
    done = threading.Event()

    def beat() -> None:
        for number in itertools.count(1):
            if done.wait(min(1.0, patience / 4)):
                return
            with suppress(OSError):
                sign(path, flags=0, beat=number)

    thread = threading.Thread(target=beat, name="kernelpkg-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def signer(path: Path) -> str:
    process, machine, _ = _read(path) or ("", "", None)
    return f"process {process.rpartition('-')[2]} on {machine}" if machine else "another process"


def is_alive(path: Path, patience: float) -> bool:
    """Return False if `path` is missing, its process has ended, or it was silent for `patience`."""
    if (found := _read(path)) is None or is_gone(found[0]):
        return False
    return time.monotonic() - _first_seen(path, found) < patience


def has_ended(path: Path) -> bool:
    """Return True if the process that signed `path` has certainly ended."""
    found = _read(path)
    return found is not None and is_gone(found[0])


@functools.lru_cache(maxsize=1024)
def _first_seen(_path: Path, _state: object) -> float:
    return time.monotonic()


def _read(path: Path) -> tuple[str, str, object] | None:
    """Return the process, its machine, and a value that differs after each beat."""
    try:
        with open(path, "rb", buffering=0) as file:
            text, modified = os.fsdecode(file.read(1024)), os.fstat(file.fileno()).st_mtime_ns
    except OSError:
        return None
    signature, _, beat = text.partition("\n")
    process, _, machine = signature.partition(" ")
    return process, machine, (beat, modified)  # an older release changes only the time
