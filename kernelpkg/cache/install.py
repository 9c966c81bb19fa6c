"""Add a finished bundle to the cache, or to a module's own folder, by one rename."""

import errno
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kernelpkg.cache.entry import Entry, open_entry, vendored_name
from kernelpkg.cache.layers import Cache, module_folders
from kernelpkg.cache.scratch import discard, scratch_in, sweep
from kernelpkg.errors import FormatError, HostError
from kernelpkg.files import list_folder, make_folder, share, writing_to
from kernelpkg.model.bundle import RECORD_NAME, Bundle, Parts

_ATTEMPTS = 10
_GONE = (errno.ENOENT, errno.ESTALE)  # gc has just removed the empty parent
_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)


def install(
    cache: Cache, staged: Path, bundle: Bundle, parts: Parts | None = None, filed_as: str = ""
) -> Entry:
    """Move `staged`, a scratch folder with the bundle's files, into the cache.

    An existing entry is kept unless it is damaged. There is no fsync: every load checks the hashes.
    """
    parts = parts or bundle.parts
    path = entry_folder(cache.writable, bundle, parts, filed_as)
    return _place(cache.writable, staged, Entry(path, bundle, parts))


def install_vendored(top: Path, staged: Path, bundle: Bundle) -> Entry:
    """As `install`, into a module's folder of vendored bundles."""
    return _place(top, staged, Entry(top / vendored_name(bundle), bundle, bundle.parts))


def remove_vendored(top: Path, folders: Iterable[Path]) -> None:
    """Remove these bundles from a module's folder of them, and all scratch files."""
    with writing_to(top):
        for folder in folders:
            discard(top, folder)
        sweep(top)
    with suppress(OSError):  # another build is using it
        (top / "tmp").rmdir()


def _place(layer: Path, staged: Path, entry: Entry) -> Entry:
    if not staged.is_relative_to(layer):  # it may be on another file system
        with scratch_in(layer) as folder:
            return _place(layer, _copy(staged, folder / "bundle"), entry)
    with writing_to(layer):
        (staged / RECORD_NAME).write_bytes(entry.bundle.record)
        for parent, _, files in os.walk(staged):
            for name in (".", *files):
                share(f"{parent}/{name}")
        for _ in range(_ATTEMPTS):
            try:
                make_folder(entry.path.parent)
                staged.rename(entry.path)
                return entry
            except OSError as error:
                # Whatever the error, the entry may be there: SMB says "permission denied" to the
                # loser of a race, and NFS may fail the repeat of a rename that has succeeded.
                if damage_of(entry.path) is None:
                    return entry
                if error.errno in _TAKEN:
                    discard(layer, entry.path)
                elif error.errno not in _GONE:
                    raise
    raise HostError(f"cannot install {entry.path}: it keeps changing", "run the command again")


def entry_folder(layer: Path, bundle: Bundle, parts: Parts, filed_as: str = "") -> Path:
    """Return an entry's folder, which is named by the digest and the arch of each part."""
    name = "+".join([bundle.digest, *sorted(str(part) for part in parts if part)])
    return module_folders(layer, "bundles", filed_as or bundle.name)[0] / bundle.key / name


def damage_of(folder: Path) -> str | None:
    """Return what is wrong with the entry in `folder`, or None."""
    list_folder(folder.parent)  # until then, NFS may remember that the entry was not there
    try:
        return open_entry(folder).damage()
    except FormatError as error:
        return error.message


def _copy(source: Path, target: Path) -> Path:
    """Copy a folder. Unlike `shutil.copytree`, this sets no mode or time, which may be refused."""
    for parent, _, files in os.walk(source):
        (copy := target / os.path.relpath(parent, source)).mkdir()
        for name in files:
            shutil.copyfile(f"{parent}/{name}", copy / name)
    return target
