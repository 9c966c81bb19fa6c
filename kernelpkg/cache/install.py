"""Add a finished bundle to the cache, by one rename."""

import errno
import os
from pathlib import Path

from kernelpkg.cache.entry import Entry, open_entry
from kernelpkg.cache.layers import Cache, bundles_folder
from kernelpkg.cache.scratch import discard
from kernelpkg.errors import FormatError, HostError
from kernelpkg.files import make_folder, share, writing_to
from kernelpkg.model.bundle import RECORD_NAME, Bundle, Parts

_ATTEMPTS = 10


def install(cache: Cache, staged: Path, bundle: Bundle, parts: Parts | None = None) -> Entry:
    """Move `staged`, a scratch folder with the bundle's files, into the cache.

    An existing entry is kept unless it is damaged. There is no fsync: every load checks the hashes.
    """
    parts = parts or bundle.parts
    entry = Entry(entry_folder(cache.writable, bundle, parts), bundle, parts)
    with writing_to(cache.writable):
        (staged / RECORD_NAME).write_bytes(bundle.record)
        for folder, _, files in os.walk(staged):
            for name in (".", *files):
                share(f"{folder}/{name}")
        for _ in range(_ATTEMPTS):
            try:
                make_folder(entry.path.parent)
                staged.rename(entry.path)
                return entry
            except FileNotFoundError:
                continue  # gc has just removed the empty parent
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR):
                    raise
            if damage_of(entry.path) is None:
                return entry
            discard(cache.writable, entry.path)
    raise HostError(f"cannot install {entry.path}: it keeps changing", "run the command again")


def entry_folder(layer: Path, bundle: Bundle, parts: Parts) -> Path:
    """Return an entry's folder, which is named by the digest and the arch of each part."""
    name = "+".join([bundle.digest, *sorted(str(part) for part in parts if part)])
    return bundles_folder(layer, bundle.name) / bundle.key / name


def damage_of(folder: Path) -> str | None:
    """Return what is wrong with the entry in `folder`, or None."""
    try:
        return open_entry(folder).damage()
    except FormatError as error:
        return error.message
