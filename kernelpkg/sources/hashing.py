"""Hash files, once per file per process."""

import hashlib
import os
import stat
import time

from kernelpkg.model.limits import BUNDLE_BYTES

# Size, inode and both times. No program can set ctime, so an edit with an old mtime still shows.
Stamp = tuple[int, int, int, int]

_CHUNK = 1 << 20
# A file that changed this recently could change again within one tick of its file system's clock.
_SETTLED_NS = 2_000_000_000

_known: dict[str, tuple[Stamp, str]] = {}


def stamp_of(status: os.stat_result) -> Stamp:
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def hash_file(path: str) -> str:
    """Read a regular file and return its SHA-256."""
    return _read(path)[1]


def hash_source(path: str, expected: Stamp | None = None) -> str | None:
    """Return a file's SHA-256, or None if it is unreadable. Cached until the file changes.

    With `expected`, also return None if the file does not have that stamp.
    """
    try:
        if (known := _known.get(path)) and known[0] == stamp_of(os.stat(path)):
            return known[1] if expected in (None, known[0]) else None
        stamp, digest = _read(path)
    except (OSError, ValueError):
        return None
    if time.time_ns() - stamp[3] > _SETTLED_NS:
        _known[path] = stamp, digest
    return digest if expected in (None, stamp) else None


def _read(path: str) -> tuple[Stamp, str]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO must not hang
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "not a regular file", path)
        if status.st_size > BUNDLE_BYTES:
            raise OSError(0, f"larger than the limit of {BUNDLE_BYTES >> 30} GiB", path)
        digest = hashlib.sha256()
        size = min(status.st_size + 1, _CHUNK)
        while chunk := os.read(fd, size):
            digest.update(chunk)
        return stamp_of(status), digest.hexdigest()
    finally:
        os.close(fd)
