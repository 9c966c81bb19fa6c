"""Take the status of every file below a folder. A cache can have tens of thousands."""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kernelpkg.capture.forks import in_shares
from kernelpkg.model.limits import BUNDLE_FILES

# A file's size, and its times of access, modification and change in nanoseconds. A plain tuple is
# several times quicker than a named one to make and to pass between processes.
Status = tuple[int, int, int, int]

_FOLDERS_FOR_A_PROCESS = 200


def survey(top: Path, is_strict: bool = False) -> dict[str, Status]:
    """Return each file's status by its relative path.

    With `is_strict`, follow links to folders, and raise an OSError for what cannot be read or is
    too much for a bundle.
    """
    files: dict[str, Status] = {}
    scan, level = functools.partial(_scan, f"{top}/", is_strict), [""]
    while level:
        shares = in_shares(scan, level, _FOLDERS_FOR_A_PROCESS)
        level = [folder for _, folders in shares for folder in folders]
        for found, _ in shares:
            files |= found
        if is_strict and max(len(files), len(level)) > BUNDLE_FILES:  # links may form a loop
            raise OSError(0, f"it holds more than the limit of {BUNDLE_FILES:,} files", str(top))
    return files


def _scan(top: str, is_strict: bool, level: Sequence[str]) -> tuple[dict[str, Status], list[str]]:
    """Return the files and the subfolders of these folders, whose paths are empty or end in /."""
    files, folders = {}, []
    for folder in level:
        with suppress(*() if is_strict else [OSError]), os.scandir(top + folder) as items:
            for item in items:
                try:
                    if not item.is_dir():
                        s = item.stat()
                        status = s.st_size, s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns
                        files[folder + item.name] = status
                    elif is_strict or not item.is_symlink():
                        folders.append(f"{folder}{item.name}/")
                except OSError:
                    if is_strict:
                        raise
    return files, folders
