"""Shared file operations: reads with a size limit, and atomic writes."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kernelpkg.errors import HostError, InputError
from kernelpkg.model.limits import MIB


def read_bounded(path: str | Path, limit: int) -> bytes:
    """Read up to `limit` + 1 bytes. The extra byte shows that the file is too large."""
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        return file.read(min(status.st_size, limit) + 1 if status.st_size else limit + 1)


def read_users_file(path: Path, limit: int) -> bytes:
    try:
        data = read_bounded(path, limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}", "check the path") from None
    if len(data) > limit:
        raise InputError(
            f"{path} is larger than the limit of {limit // MIB} MiB",
            "check that it is the right file",
        )
    return data


def list_folder(folder: str | Path) -> list[str]:
    """Return a folder's names, sorted, or [] if it is missing or unreadable."""
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def unique_name() -> str:
    return os.urandom(8).hex()


@contextmanager
def marking(path: Path) -> Iterator[None]:
    """Keep an empty file at `path` during the block, if one can be made. A kill leaves it there."""
    with suppress(OSError):
        path.write_bytes(b"")
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()


def share(path: str | Path | int) -> None:
    """Make a path readable by all, whatever the umask. Other users read caches and registries."""
    mode = os.stat(path).st_mode
    wanted = 0o555 if stat.S_ISDIR(mode) else 0o444
    if mode & wanted != wanted:
        with suppress(OSError):  # on SMB, exFAT and many FUSE mounts, the mount decides the modes
            os.chmod(path, stat.S_IMODE(mode) | wanted)


def make_folder(path: Path) -> Path:
    """Create a folder and its parents, readable by everyone, and return it."""
    if not path.is_dir():
        make_folder(path.parent)
        try:
            path.mkdir()
            share(path)
        except FileExistsError:
            list_folder(path.parent)  # until then, NFS may remember that it was not there
            if not path.is_dir():
                raise
    return path


def write_atomically(path: Path, data: bytes, sync: bool = False) -> None:
    with replacing(path, sync) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, sync: bool = False, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Open a new file that replaces `path` when the block ends, so readers never see a part.

    Until then it is at `draft`, or else beside `path`.
    """
    make_folder(path.parent)
    draft = draft or path.parent / f".{unique_name()}.tmp"
    try:
        with draft.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        share(draft)
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


@contextmanager
def writing_to(folder: str | Path) -> Iterator[None]:
    """Turn an OSError in the block into a HostError that names `folder` and a remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise HostError(
                f"no space is left for {folder}: {error.strerror}",
                "free some, run `kernelpkg gc --max-size SIZE`, or use another disk",
            ) from None
        raise HostError(f"cannot write to {folder}: {error}", "check its permissions") from None
