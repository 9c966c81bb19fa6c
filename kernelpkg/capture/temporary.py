"""Temporary folders that the next start removes, if their process is killed before it can.

A folder's name holds the machine and the process that made it, and that process holds a lock on it.
The lock is what tells after a container has restarted, when the process ids start again from 1.
"""

import fcntl
import functools
import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernelpkg.cache.scratch import is_gone, process_id
from kernelpkg.files import list_folder, unique_name
from kernelpkg.model import codec

DRAFT = ".kernelpkg-"  # the prefix of one inside a folder that is not kernelpkg's own
ABANDONED_AFTER = 24 * 3600  # seconds without a change, for a folder of another machine


@contextmanager
def temporary_folder(parent: Path, prefix: str, mode: int = 0o777) -> Iterator[Path]:
    """Make a folder in `parent`, and remove it afterwards."""
    while True:
        folder = parent / f"{prefix}{_machine()}-{process_id()}-{unique_name()}"
        folder.mkdir(mode)
        try:
            with _locked(folder) as is_held:
                if is_held is not False and folder.exists():  # or a sweep came before the lock
                    try:
                        yield folder
                    finally:
                        shutil.rmtree(folder, ignore_errors=True)
                    return
        finally:
            with suppress(OSError):
                folder.rmdir()


def sweep(parent: Path, prefix: str) -> None:
    """Remove the temporary folders that killed processes left in `parent`."""
    pattern = re.compile(rf"{re.escape(prefix)}([0-9a-f]{{8}})-(.+)-[0-9a-f]{{16}}")
    for match in filter(None, map(pattern.fullmatch, list_folder(parent))):
        name, machine, process = match[0], *match.groups()
        with suppress(OSError), _locked(parent / name) as is_held:
            is_old = time.time() - (parent / name).lstat().st_mtime > ABANDONED_AFTER
            lock_tells = machine == _machine() and is_held is not None
            if is_held if lock_tells else (is_gone(process) or is_old):
                shutil.rmtree(parent / name, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[bool | None]:
    """Try to lock a folder. Yield whether that worked, or None where locks mean nothing."""
    descriptors: list[int] = []
    try:
        try:
            for _ in range(2):  # the second must be refused
                descriptors.append(os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW))
                fcntl.flock(descriptors[-1], fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = None
        except BlockingIOError:
            is_held = len(descriptors) == 2
        except OSError:
            is_held = None
        yield is_held
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


@functools.cache
def _machine() -> str:
    """Return an id of this boot of this machine, which all of its containers share."""
    try:
        return codec.sha256(Path("/proc/sys/kernel/random/boot_id").read_bytes())[:8]
    except OSError:
        return unique_name()[:8]
