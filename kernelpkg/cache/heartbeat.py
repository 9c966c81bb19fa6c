"""Tell a slow process from a stopped or dead one, on this machine or on another."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelpkg.cache.scratch import is_gone, process_id


def sign(path: Path, pid: int | None = None) -> None:
    """Write the process's id and machine into `path`."""
    path.write_text(f"{process_id(pid)} {os.uname().nodename}")


@contextmanager
def beating(path: Path, patience: float) -> Iterator[None]:
    """Touch `path` regularly while the block runs."""
    done = threading.Event()

    def beat() -> None:
        while not done.wait(min(1.0, patience / 4)):
            with suppress(OSError):
                os.utime(path)

    thread = threading.Thread(target=beat, name="kernelpkg-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def signer(path: Path) -> str:
    process, machine = _read(path)
    return f"process {process.rpartition('-')[2]} on {machine}" if machine else "another process"


def is_alive(path: Path, patience: float) -> bool:
    """Return True if `path` was touched within `patience` seconds, and its process may be alive."""
    try:
        recent = time.time() - path.stat().st_mtime < patience
    except OSError:
        return False
    return recent and not is_gone(_read(path)[0])


def _read(path: Path) -> tuple[str, str]:
    try:
        process, _, machine = path.read_text(errors="replace").partition(" ")
    except OSError:
        return "", ""
    return process, machine
