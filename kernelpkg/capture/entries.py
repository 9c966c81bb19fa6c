"""Compare a recording's entries with those in a tool's folder, and copy the ones that it needs.

This is the loop that runs once for each file, so it uses plain strings and descriptors.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple, TypeVar

from kernelpkg.cache.entry import REPAIR, DamagedError
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.folder import SEEDED_NS
from kernelpkg.model.bundle import File

T = TypeVar("T")

# A file to seed: its path, and what it must hold. Only a bundle's has a hash.
Source = tuple[str, File]
Members = Mapping[str, Source]  # by their paths in the tool's folder

_UNREAD = (0, SEEDED_NS)  # the times of access and modification


class Staged(NamedTuple):
    """What became of some entries."""

    copied: list[str]  # these are in the draft
    kept: list[str]  # these were seeded earlier
    unlike: list[str]  # the tool has its own, with other content
    warnings: list[str]


def by_entry(adapter: CacheAdapter, files: Mapping[str, T]) -> dict[str, dict[str, T]]:
    """Group files by their entry."""
    entries: dict[str, dict[str, T]] = {}
    entry_of = re.compile(adapter.entry).match  # as `adapter.entry_of`, in half the time
    for name, source in files.items():
        entries.setdefault(match[0] if (match := entry_of(name)) else name, {})[name] = source
    return entries


def relocated(adapter: CacheAdapter, content: bytes, path: str) -> bytes:
    """Return what a file must hold when the tool reads it at `path`."""
    is_relocated = adapter.relocated and re.fullmatch(adapter.relocated, path)
    return adapter.relocate(content, path) if is_relocated else content


def stage(
    adapter: CacheAdapter, folder: str, draft: str, entries: Iterable[tuple[str, Members, bool]]
) -> Staged:
    """Copy into `draft` each entry that `folder` lacks, or has damaged.

    An entry comes with its files, and whether `folder` has anything by its name.
    """
    staged = Staged([], [], [], [])
    made: set[str] = set()
    for entry, members, is_there in entries:
        try:
            wanted = {
                name: relocated(adapter, _verified(*source), f"{folder}/{name}")
                for name, source in members.items()
            }
        except ValueError as error:
            staged.warnings.append(f"{adapter.name}: {entry} is not seeded: {error}")
            continue
        if not is_there or _needs_copy(adapter, folder, entry, wanted, staged):
            for name, content in wanted.items():
                path = f"{draft}/{name}"
                if (parent := path.rpartition("/")[0]) not in made:
                    _make_folder(parent)
                    made.add(parent)
                _write(path, content)
            staged.copied.append(entry)
    return staged


def _verified(path: str, recorded: File) -> bytes:
    """Return a file's bytes. A bundle's are hashed here, so that they are read only once."""
    try:
        content = _read(path, recorded.size)
    except OSError as error:
        hint = REPAIR if recorded.sha256 else "make it readable, or record again"
        raise DamagedError(f"cannot read {path}: {error.strerror}", hint) from None
    if not recorded.sha256 and len(content) != recorded.size:
        raise DamagedError(f"{path} changed while it was read", "start again")
    if recorded.sha256 and sha256(content).hexdigest() != recorded.sha256:
        raise DamagedError(f"{path} does not have its recorded hash", REPAIR)
    return content


def _needs_copy(
    adapter: CacheAdapter, folder: str, entry: str, wanted: Mapping[str, bytes], staged: Staged
) -> bool:
    """Return True if an entry in `folder` is to be replaced. If not, note why in `staged`."""
    found: dict[str, bytes] = {}
    ours = set()
    for name in wanted:
        with suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(f"{folder}/{name}")
            found[name] = _read(f"{folder}/{name}", status.st_size)
            if status.st_mtime_ns == SEEDED_NS:
                ours.add(name)
    unlike = [name for name in found if found[name] != wanted[name]]
    if not unlike and len(found) == len(wanted):
        if ours:
            staged.kept.append(entry)
            with suppress(OSError):
                for name in wanted:
                    os.utime(f"{folder}/{name}", ns=_UNREAD)
        return False
    if any(_is_damaged(name, found[name], wanted[name]) for name in unlike):
        staged.warnings.append(f"{adapter.name}: replaced the damaged entry {folder}/{entry}")
    elif unlike and (adapter.is_tuning or not ours.issuperset(unlike)):
        staged.unlike.append(entry)
        return False
    return True


def _is_damaged(name: str, found: bytes, wanted: bytes) -> bool:
    """Return True if a file is cut short, zeroed or no longer JSON, as a crash leaves one."""
    if wanted.startswith(found.rstrip(b"\0")):
        return True
    return name.endswith(".json") and _is_json(wanted) and not _is_json(found)


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except ValueError:
        return False
    return True


def _read(path: str, size: int) -> bytes:
    """Read a file that should have this size, and one byte more if it is longer."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO must not hang
    try:
        content = os.read(descriptor, size + 1)
        while len(content) < size and (more := os.read(descriptor, size + 1 - len(content))):
            content += more
        return content
    finally:
        os.close(descriptor)


def _write(path: str, content: bytes) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
    try:
        done = os.write(descriptor, content)
        while done < len(content):
            done += os.write(descriptor, memoryview(content)[done:])
        os.utime(descriptor, ns=_UNREAD)
    finally:
        os.close(descriptor)


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path)
    except OSError:
        os.makedirs(path, exist_ok=True)
