"""Leave the command room on each file system that is filled for it."""

import errno
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from kernelpkg.errors import HostError
from kernelpkg.files import writing_to
from kernelpkg.model.sizes import format_size

# The command keeps half of what was free, or this much if that is less.
_BYTES_KEPT, _FILES_KEPT = 1 << 30, 100_000
_FULL = (errno.ENOSPC, errno.EDQUOT)


class Room:
    """What may still be written on each file system. One that has run out stays so."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[int, int]] = {}  # bytes and files, by device
        self._full: set[int] = set()

    def require(self, folder: Path, sizes: Collection[int] = ()) -> None:
        """Raise a HostError unless new files of these sizes would leave the command its share."""
        with writing_to(folder):
            device, disk = os.stat(folder).st_dev, os.statvfs(folder)
        if not disk.f_blocks:
            return  # it does not say, as with some FUSE mounts
        free, block = disk.f_bavail * disk.f_frsize, min(disk.f_frsize, 4096)
        share = min(free // 2, _BYTES_KEPT), min(disk.f_favail // 2, _FILES_KEPT)
        bytes_kept, files_kept = self._kept.setdefault(device, share)
        needed = sum(-size % block + size for size in sizes)
        if free - needed < bytes_kept or (disk.f_files and disk.f_favail - len(sizes) < files_kept):
            self._full.add(device)
        if device in self._full:
            raise HostError(
                f"no space would be left for the command in {folder}, which has "
                f"{format_size(free)} free; {len(sizes):,} files take {format_size(needed)}",
                "free some, or use another disk",
            )

    @contextmanager
    def filling(self, folder: Path) -> Iterator[None]:
        """As `writing_to`, and note if the block runs out of room, as under a quota."""
        with writing_to(folder):
            try:
                yield
            except OSError as error:
                if error.errno in _FULL:
                    self._full.add(os.stat(folder).st_dev)
                raise

    def has_run_out(self, folder: Path) -> bool:
        return folder.exists() and os.stat(folder).st_dev in self._full
