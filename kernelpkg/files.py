"""File operations that every layer shares: bounded reads, and writes that appear all at once."""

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
    """At most one byte more than `limit`, so that the caller can tell that there is too much."""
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
    """Sorted; a folder that is missing or unreadable is empty."""
    try:
        return sorted(os.listdir(folder))
    except (OSError, ValueError):
        return []


def unique_name() -> str:
    return os.urandom(8).hex()


def share(path: str | Path | int) -> None:
    """Let everyone read, whatever the umask: caches and registries are read by other users."""
    mode = os.stat(path).st_mode
    wanted = 0o555 if stat.S_ISDIR(mode) else 0o444
    if mode & wanted != wanted:
        os.chmod(path, stat.S_IMODE(mode) | wanted)


def make_folder(path: Path) -> Path:
    """Like `mkdir -p`. The folders that it makes are readable by everyone."""
    if not path.is_dir():
        make_folder(path.parent)
        try:
            path.mkdir()
            share(path)
        except FileExistsError:
            if not path.is_dir():
                raise
    return path


def write_atomically(path: Path, data: bytes, sync: bool = False) -> None:
    with replacing(path, sync) as file:
        file.write(data)


@contextmanager
def replacing(path: Path, sync: bool = False) -> Iterator[BinaryIO]:
    """Open a new file that replaces `path` when the block ends, so readers never see a part."""
    draft = make_folder(path.parent) / f".{unique_name()}.tmp"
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
    """Turn a failed write into an error that names the place and the remedy."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise HostError(
                f"no space is left for {folder}: {error.strerror}",
                "free some, run `kernelpkg gc --max-size SIZE`, or use another disk",
            ) from None
        raise HostError(
            f"cannot write to {folder}: {error}", "check the folder and its permissions"
        ) from None
