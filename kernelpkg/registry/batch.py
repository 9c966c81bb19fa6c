"""Write a release in a few commits, to a store that has a quota of them."""

import shutil
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from pathlib import Path
from typing import TypeVar

from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.index import Blob, Index
from kernelpkg.registry import store
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.trust import Envelope
from kernelpkg.registry.writer import Change, Writer
from kernelpkg.threads import in_parallel

T = TypeVar("T")

_FILES = 250  # in one commit, as the Hub's own uploader starts with
_BYTES = 1 << 30  # of blobs that wait on the local disk
_SECONDS = 600  # of finished work that a killed build may lose


class BatchWriter(Writer):
    """Holds blobs and changes back. A change that fails is reported by `settle` or `finish`."""

    def __init__(self, registry: Registry, key_files: Sequence[str] = ()) -> None:
        super().__init__(registry, key_files)
        self._guard = threading.Lock()
        self._stack = ExitStack()
        self._folder: Path | None = None
        self._blobs: dict[Blob, Path] = {}
        self._changes: dict[str, list[Change]] = {}
        self._offers: dict[str, Envelope | None] = {}
        self._failures: dict[str, KernelpkgError] = {}
        self._due = time.monotonic() + _SECONDS

    def upload(self, blobs: Mapping[Blob, Path]) -> None:
        with self._guard:
            if self._folder is None:
                self._folder = self._stack.enter_context(scratch(Cache(self.registry.settings)))
            for blob, path in blobs.items():
                if (held := self._folder / blob.sha256) not in self._blobs.values():
                    self._blobs[blob] = Path(shutil.move(path, held))
            if len(self._blobs) >= _FILES or sum(blob.size for blob in self._blobs) >= _BYTES:
                self._send_blobs()

    def update(self, name: str, change: Change, offer: Envelope | None = None) -> None:
        with self._guard:
            self._changes.setdefault(name, []).append(change)
            self._offers[name] = offer
            if time.monotonic() > self._due:
                self._send_changes()

    def settle(self) -> dict[str, KernelpkgError]:
        with self._guard, self._stack:
            self._send_changes()
            failures, self._failures, self._blobs, self._folder = self._failures, {}, {}, None
        return failures

    def _send_blobs(self) -> None:
        for blobs in _groups(list(self._blobs)):
            super().upload({blob: self._blobs[blob] for blob in blobs})
            for blob in blobs:
                self._blobs.pop(blob).unlink()

    def _send_changes(self) -> None:
        for names in _groups(list(self._changes)):
            refused: dict[str, KernelpkgError] = {}
            try:
                self._send_blobs()
                self.changed |= self._replace(partial(self._compose_all, names, refused))
            except KernelpkgError as error:
                self._failures |= dict.fromkeys(names, error)
            self._failures |= refused
        self._changes, self._offers, self._due = {}, {}, time.monotonic() + _SECONDS

    def _compose_all(
        self, names: Sequence[str], refused: dict[str, KernelpkgError]
    ) -> dict[str, bytes]:
        """Return these modules' new indexes and the catalog. Note in `refused` those left out."""
        refused.clear()

        def compose(name: str) -> bytes | None:
            try:
                change = partial(_apply, self._changes[name])
                return self._compose(name, change, self._offers[name])
            except KernelpkgError as error:  # it must not keep the other modules back
                refused[name] = error
                return None

        composed = zip(names, in_parallel(compose, names, 8), strict=True)
        indexes = {name: data for name, data in composed if data}
        files = {store.index_path(name): data for name, data in indexes.items()}
        return files and files | self._catalog_with(indexes)


def open_writer(registry: Registry, key_files: Sequence[str] = ()) -> Writer:
    """Return the writer that suits a registry's kind of store."""
    kind = BatchWriter if isinstance(registry.store, store.Repository) else Writer
    return kind(registry, key_files)


def _apply(changes: Sequence[Change], index: Index) -> Index:
    return reduce(lambda result, change: change(result), changes, index)


def _groups(items: Sequence[T]) -> Iterator[Sequence[T]]:
    return (items[start : start + _FILES] for start in range(0, len(items), _FILES))
