"""Private work folders. Finished work leaves them by one rename."""

import functools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from kernelpkg.cache.layers import Cache
from kernelpkg.files import list_folder, make_folder, replacing, share, unique_name, writing_to
from kernelpkg.model import codec

_DAY = 24 * 3600
_LONG_NAME = 255
_RACES = 10


def scratch(cache: Cache) -> AbstractContextManager[Path]:
    """Make a temporary folder in the cache. An OSError in the block becomes a HostError."""
    return scratch_in(cache.writable)


def build_scratch(cache: Cache) -> AbstractContextManager[Path]:
    """Make a temporary folder for compilers, which need symbolic links and long names.

    It is in the cache if that has both, and else in TMPDIR, which often has less room.
    """
    with scratch(cache) as folder:
        try:
            (folder / ("x" * _LONG_NAME)).symlink_to(".")
            layer = cache.writable
        except OSError:
            layer = cache.temporary(f"{cache.writable} lacks symbolic links or long names")
    return scratch_in(layer)


@contextmanager
def temporary_folder(path: Path) -> Iterator[Path]:
    """Make a folder for the block. A failure to remove it does not undo the block's work."""
    _in_parent(path, lambda: path.mkdir(0o700))
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def write_in(layer: Path, path: Path, data: bytes, sync: bool = False) -> None:
    """Replace a file of a layer atomically. If this process is killed, `sweep` finds the draft."""
    make_folder((draft := _new_path(layer)).parent)
    with replacing(path, sync, draft) as file:
        file.write(data)


def discard(layer: Path, path: Path) -> None:
    """Rename a path and then delete it, so that no reader sees half a folder.

    What cannot be deleted yet, such as an open file on NFS, is left for a later `sweep`.
    """
    doomed = _new_path(layer)
    make_folder(doomed.parent)
    with suppress(FileNotFoundError):
        path.rename(doomed)
    if doomed.is_dir() and not doomed.is_symlink():
        shutil.rmtree(doomed, ignore_errors=True)
    else:
        with suppress(OSError):
            doomed.unlink()


def time_in(layer: Path) -> int:
    """Return the time, in nanoseconds, by the clock that dates a layer's files: a file server's."""
    probe = _new_path(layer)
    try:
        make_folder(probe.parent)
        probe.write_bytes(b"")
        return probe.stat().st_ctime_ns
    except OSError:
        return time.time_ns()
    finally:
        with suppress(OSError):
            probe.unlink()


def is_a_day_old(layer: Path, path: Path) -> bool:
    """Return True if a path in `layer` has not changed for a day."""
    changed = path.lstat().st_ctime
    # This machine's clock is cheap to read, and spares most paths a look at the file server's.
    return time.time() - changed > _DAY and time_in(layer) / 1e9 - changed > _DAY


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


@contextmanager
def scratch_in(layer: Path) -> Iterator[Path]:
    """As `scratch`, in this layer."""
    with writing_to(layer):
        sweep(layer)
        with temporary_folder(_new_path(layer)) as folder:
            share(folder)
            yield folder


def _in_parent(path: Path, create: Callable[[], object]) -> None:
    """Make a path's folder and call `create`. Another build may remove that folder while empty."""
    for _ in range(_RACES):
        with suppress(FileNotFoundError, FileExistsError):
            make_folder(path.parent)
            create()
            return
    create()


def _is_abandoned(path: Path) -> bool:
    """Return True if a folder's process has ended or, on another machine, is a day old."""
    if path.name.startswith(_pid_space()):
        return is_gone(path.name.rpartition("-")[0])
    return is_a_day_old(path.parents[1], path)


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
