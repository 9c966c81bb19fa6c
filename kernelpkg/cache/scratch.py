"""Private work folders. Finished work leaves them by one rename."""

import functools
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelpkg.cache.layers import Cache
from kernelpkg.files import list_folder, make_folder, unique_name, writing_to
from kernelpkg.model import codec

_ABANDONED_AFTER = 24 * 3600


@contextmanager
def scratch(cache: Cache) -> Iterator[Path]:
    """Make a temporary folder in the cache. An OSError in the block becomes a HostError."""
    with writing_to(cache.writable):
        sweep(cache.writable)
        folder = make_folder(_new_path(cache.writable))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def discard(layer: Path, path: Path) -> None:
    """Rename a path and then delete it, so that no reader sees half a folder."""
    doomed = _new_path(layer)
    make_folder(doomed.parent)
    with suppress(FileNotFoundError):
        path.rename(doomed)
        if doomed.is_dir() and not doomed.is_symlink():
            shutil.rmtree(doomed, ignore_errors=True)
        else:
            doomed.unlink()


def sweep(layer: Path) -> None:
    """Remove what killed processes left behind."""
    for name in list_folder(layer / "tmp"):
        if not re.fullmatch(r"[0-9a-f]{12}-[0-9]+-[0-9a-f]{16}", name):
            continue  # the cache may have been put in a folder with a tmp of its own
        path = layer / "tmp" / name
        with suppress(OSError):
            if _is_abandoned(path):
                discard(layer, path)


def process_id(pid: int | None = None) -> str:
    """Return an id for a process that is unique among machines and containers."""
    return f"{_pid_space()}-{pid or os.getpid()}"


def is_gone(process: str) -> bool:
    """Return True if a process has certainly ended. One on another machine gives False."""
    space, _, pid = process.partition("-")
    if space != _pid_space() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except ProcessLookupError:
        return True
    except (OSError, OverflowError):
        return False


def _is_abandoned(path: Path) -> bool:
    """Return True if a folder's process has ended or, on another machine, is a day old."""
    if path.name.startswith(_pid_space()):
        return is_gone(path.name.rpartition("-")[0])
    return time.time() - path.lstat().st_ctime > _ABANDONED_AFTER


def _new_path(layer: Path) -> Path:
    return layer / "tmp" / f"{process_id()}-{unique_name()}"


@functools.cache
def _pid_space() -> str:
    identity = [os.uname().nodename]
    with suppress(OSError):
        identity += (
            os.readlink("/proc/self/ns/pid"),
            Path("/proc/sys/kernel/random/boot_id").read_text(),
        )
    return codec.digest_of(identity)[:12]
