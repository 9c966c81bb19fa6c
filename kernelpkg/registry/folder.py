"""A registry in a folder, which any static web server can serve."""

import errno
import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from kernelpkg import writable
from kernelpkg.errors import RegistryError
from kernelpkg.files import make_folder, replacing, unique_name, write_atomically, writing_to
from kernelpkg.registry.store import CHUNK, Chunks, NoRegistryError, NotFoundError, Stored
from kernelpkg.sources.hashing import hash_file


class FolderStore:
    remote = False

    def __init__(self, root: Path, patience: float) -> None:
        self.url = str(root)
        self._root = root
        self._patience = patience

    def read(self, path: str, start: int = 0) -> Chunks:
        try:
            with (self._root / path).open("rb") as file:
                file.seek(start)
                while chunk := file.read(CHUNK):
                    yield chunk
        except OSError as error:
            if not self._root.is_dir():
                raise NoRegistryError("there is no such folder", "check the path") from None
            kind = NotFoundError if isinstance(error, FileNotFoundError) else RegistryError
            raise kind(f"cannot read {path}: {error.strerror}") from None

    def check_writable(self) -> None:
        for folder in (self._root, self._root / "index", self._root / "blobs"):
            writable.check_folder(folder)
        with writing_to(self._root):
            make_folder(self._root)

    def put(self, files: Mapping[str, Path]) -> None:
        with writing_to(self._root):
            for path, source in files.items():
                target = self._root / path
                with suppress(OSError):
                    os.utime(target)  # so that `prune` spares it until it is listed
                    if target.is_file() and hash_file(str(target)) == hash_file(str(source)):
                        continue
                # Synced, because a registry may hold the only copy.
                with source.open("rb") as reader, replacing(target, sync=True) as writer:
                    shutil.copyfileobj(reader, writer)

    def revision(self, path: str) -> str | None:
        with writing_to(self._root):
            make_folder(self._root)
            try:
                with (self._root / path).open("rb") as file:
                    return hashlib.file_digest(file, "sha256").hexdigest()
            except FileNotFoundError:
                return None

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        """Compare and swap by renames alone, since flock cannot be trusted on shared disks.

        The lock is a folder with its owner's draft in it; a rename onto it fails unless it is
        empty. Moving the draft out both commits and unlocks. A stale lock is broken by deleting
        the draft, which also makes its owner's commit fail.
        """
        target = self._root / path
        lock = target.with_name(f".{target.name}.lock")
        name = unique_name()
        with writing_to(self._root):
            private = make_folder(target.parent / f".{name}.tmp")
            try:
                write_atomically(private / name, data, sync=True)
                self._take(private, lock)
                if self.revision(path) != revision:
                    return False
                (lock / name).replace(target)
                return True
            except FileNotFoundError:
                return False
            finally:
                shutil.rmtree(private, ignore_errors=True)
                (lock / name).unlink(missing_ok=True)
                with suppress(OSError):
                    lock.rmdir()

    def now(self) -> float:
        try:
            with tempfile.TemporaryFile(dir=self._root) as probe:
                return _written(os.fstat(probe.fileno()))
        except OSError:  # a dry run needs no right to write
            return time.time()

    def walk(self, folder: str) -> list[Stored]:
        try:
            return list(self._walk(folder))
        except OSError as error:
            message = f"cannot list {error.filename}: {error.strerror}"
            raise RegistryError(message, "check its permissions") from None

    def delete(self, path: str, cutoff: float) -> bool:
        """Move the file aside and check it again, since `put` may have touched it meanwhile."""
        target = self._root / path
        aside = target.with_name(f".{unique_name()}.tmp")
        with writing_to(self._root), suppress(FileNotFoundError):
            if _written(target.lstat()) > cutoff:
                return False
            target.rename(aside)
            if aside.lstat().st_mtime > cutoff:
                aside.replace(target)
                return False
            aside.unlink()
        return True

    def _walk(self, folder: str) -> Iterator[Stored]:
        with suppress(FileNotFoundError), os.scandir(self._root / folder) as entries:
            for entry in entries:
                path = f"{folder}/{entry.name}"
                with suppress(FileNotFoundError):
                    if not entry.is_dir(follow_symlinks=False):
                        status = entry.stat(follow_symlinks=False)
                        yield Stored(path, status.st_size, _written(status))
                    elif not entry.name.startswith("."):  # a lock or a draft of `swap`
                        yield from self._walk(path)

    def _take(self, private: Path, lock: Path) -> None:
        first_seen: dict[Path, float] = {}
        while True:
            try:
                private.rename(lock)
                return
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            with suppress(FileNotFoundError):
                for draft in lock.iterdir():
                    now = time.monotonic()
                    if now - first_seen.setdefault(draft, now) > min(self._patience, 5):
                        draft.unlink()
            time.sleep(0.01)


def _written(status: os.stat_result) -> float:
    """Return when a file came here. A copy that is still arriving may keep its source's mtime."""
    return max(status.st_mtime, status.st_ctime)
