"""Locks that save duplicate work. Results stay correct if two processes hold the same one."""

import fcntl
import functools
import itertools
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from kernelpkg import log
from kernelpkg.cache import heartbeat
from kernelpkg.cache.layers import Cache
from kernelpkg.files import list_folder, unique_name, writing_to
from kernelpkg.model import codec

if TYPE_CHECKING:
    from filelock import BaseFileLock

_POLL = 0.05
_GRACE = 1.0  # seconds that a new holder has to write its id


@contextmanager
def exclusive(cache: Cache, resource: object, what: str) -> Iterator[None]:
    """Hold this cache's lock on `resource`, which is any JSON value.

    Wait for as long as the holder is alive. If it stops, all its waiters move to the next lock
    of a numbered series, so that only one of them takes over.
    """
    import filelock  # slow to import, and most commands take no lock

    with ExitStack() as stack:
        with writing_to(cache.writable):
            folder = cache.folder("locks")
            kind = filelock.FileLock if _has_flock(folder) else filelock.SoftFileLock
            for turn in itertools.count():
                stem = folder / f"{codec.digest_of(resource)[:32]}-{turn}"
                lock, holder = kind(f"{stem}.lock"), Path(f"{stem}.holder")
                if _acquire(lock, holder, cache.patience, what):
                    break
            stack.callback(_release, lock, holder)
            heartbeat.sign(holder)
        stack.enter_context(heartbeat.beating(holder, cache.patience))
        yield


def _acquire(lock: "BaseFileLock", holder: Path, patience: float, what: str) -> bool:
    seen_alive = time.monotonic()
    announced = False
    while True:
        with suppress(TimeoutError):
            lock.acquire(timeout=0)
            return True
        if is_late := time.monotonic() - seen_alive > _GRACE:
            list_folder(holder.parent)  # until then, NFS may remember that it was not there
        if heartbeat.is_alive(holder, patience):
            seen_alive = time.monotonic()
            if not announced:
                log.info(f"waiting for {heartbeat.signer(holder)}, which is {what}")
                announced = True
        elif is_late:
            log.warn(
                f"{heartbeat.signer(holder)} was {what}, and has been silent for "
                f"{patience:g} s (KERNELPKG_TIMEOUT); going on without it"
            )
            return False
        time.sleep(_POLL)


def _release(lock: "BaseFileLock", holder: Path) -> None:
    """Let go of a lock. A file that cannot be removed must not undo the work done under it."""
    for step in (holder.unlink, lock.release):
        with suppress(OSError):
            step()


@functools.cache
def _has_flock(folder: Path) -> bool:
    """Return True if flock works here. Some NFS mounts grant every lock, and Lustre may refuse."""
    probe = folder / f"{unique_name() * 2}-0.lock"  # gc knows this name, if the file is left
    try:
        with probe.open("wb") as first, probe.open("rb+") as second, suppress(OSError):
            try:
                fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
    finally:
        with suppress(OSError):
            probe.unlink()
    log.warn_once(f"flock does not work in {folder}; that is safe, but work may be repeated")
    return False
