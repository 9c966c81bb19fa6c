"""Check that an output can be written, before the work that fills it starts."""

import os
import tempfile
from pathlib import Path

from kernelpkg.errors import HostError, InputError


def check_folder(folder: Path) -> None:
    """Raise unless a file can be made in `folder`, once it and its parents are created.

    It makes a file and removes it, because permission bits say too little on a network disk.
    """
    folder = folder.absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=existing, prefix=".").close()
    except OSError as error:
        message = f"cannot write to {existing}: {error.strerror}"
        raise HostError(message, "check its permissions, or use another folder") from None


def check_file(path: Path) -> None:
    """Raise unless `files.write_atomically` can write `path`."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder", "name a file")
    check_folder(path.parent)
