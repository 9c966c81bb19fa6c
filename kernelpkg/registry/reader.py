"""Read a registry, and check what is read against its signatures and hashes."""

import hashlib
import io
import operator
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar

from kernelpkg.errors import FormatError, RegistryError
from kernelpkg.files import share
from kernelpkg.model import app, codec, limits, names, user_toml
from kernelpkg.model.bundle import Bundle, parse_bundle
from kernelpkg.model.codec import Json
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.registry import blobs, retry, store, trust
from kernelpkg.registry.store import (
    ForbiddenError,
    NotFoundError,
    RetryableError,
    Store,
    TransientError,
)
from kernelpkg.registry.trust import Envelope
from kernelpkg.settings import Settings

T = TypeVar("T")
Progress = Callable[[int], None]  # is told of each number of bytes received
Track = Callable[[str, int], Progress]  # starts to show a transfer, given its label and size

_RECORD_MIB = limits.RECORD_BYTES // limits.MIB
_OUTAGE_SECONDS = 60  # for which a registry that has used up its retries is not asked
_DAMAGED = "the registry or a proxy is at fault: publish again, or use another registry"


class Registry:
    """With `filed_as`, it is one module's own, and `settings` has that module's keys, if any."""

    def __init__(self, files: Store, settings: Settings, filed_as: str = "") -> None:
        trust.check_public_keys(settings.trusted_keys)
        self.store = files
        self.url = files.url
        self.settings = settings
        self.filed_as = filed_as  # the cache's name for all that comes from it
        self._records: dict[str, Bundle] = {}
        self._outage = TransientError("")
        self._outage_ends = 0.0
        self._retried: type[RetryableError] = RetryableError

    def index(self, name: str) -> Index | None:
        """Return a module's trusted index, or None if the module is not published."""
        envelope = self.envelope(name)
        if envelope:
            self.is_vouched(envelope)
        return envelope.index if envelope else None

    def envelope(self, name: str) -> Envelope | None:
        """Return a module's index with its signatures, which are not yet checked."""
        data = self.read(store.index_path(name))
        with self.in_use():
            return None if data is None else trust.open_envelope(data, name)

    def is_vouched(self, envelope: Envelope, locked: bool = False) -> bool:
        keys = self.settings.trusted_keys
        lenient = self.settings.allow_unsigned or not self.store.remote
        with self.in_use():
            if self.filed_as:
                return trust.is_vouched_by_own(envelope, keys, locked)
            return trust.is_vouched(envelope, keys, unsigned_is_fine=lenient, locked=locked)

    def names(self) -> list[str]:
        """Return every module's name, from the unsigned catalog. No download needs it."""

        def read(document: Json) -> list[str]:
            return list(map(names.check_name, codec.expect_list(document["modules"], str)))

        data = self.read(store.CATALOG)
        with self.in_use():
            return [] if data is None else codec.decode(data, store.CATALOG, read)

    def suggest(self, name: str) -> str:
        """Return a hint that names a published module like `name`, or "". Costs a request."""
        with suppress(RegistryError):
            return user_toml.suggest(name, set(self.names()) - {name})
        return ""

    def record(self, name: str, listing: Listing) -> Bundle:
        if listing.digest not in self._records:
            with self.in_use():
                if max(listing.record.size, listing.record.unpacked) > limits.RECORD_BYTES:
                    raise FormatError(f"a record is over the limit of {_RECORD_MIB} MiB")
                self._receive(listing.record, archive := io.BytesIO(), lambda _size: None)
                record = blobs.unpack_record(archive, listing.record)
                self._records[listing.digest] = parse_bundle(record, listing.digest)
        bundle = self._records[listing.digest]
        fields = operator.attrgetter("key", "sources_id", "kind", "target", "requires")
        if (name, fields(listing)) != (bundle.name, fields(bundle)):
            with self.in_use():
                raise FormatError(f"the index of {name} misdescribes {listing.digest[:12]}")
        return bundle

    def is_app(self, index: Index) -> bool:
        """Return True for the index of an APP. A `files` module may have numbered versions too."""
        return any(self.record(index.name, newest).is_app for newest in app.newest_first(index)[:1])

    def holds(self, listing: Listing) -> bool:
        """Return True if a bundle's blobs are intact. A remote blob is checked only by length."""

        def is_whole(blob: Blob) -> bool:
            path, patience = store.blob_path(blob), self.settings.timeout
            start = blob.size - 1 if self.store.remote else 0
            digest, size = hashlib.sha256(), start
            for chunk in retry.resuming(self.store, path, start, patience):
                digest.update(chunk)
                size += len(chunk)
            return size == blob.size and (self.store.remote or digest.hexdigest() == blob.sha256)

        try:
            with self.in_use():
                return all(map(is_whole, (listing.record, *listing.blobs)))
        except TransientError:
            raise
        except RegistryError:
            return False

    @contextmanager
    def download(self, blob: Blob, path: Path, progress: Progress) -> Iterator[BinaryIO]:
        """Download a blob into `path`, resuming a partial file, and yield it open and verified.

        Two processes may share the file: they write the same bytes at the same offsets.
        """
        with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            share(file.fileno())
            with self.in_use():
                resumed = os.fstat(file.fileno()).st_size > 0
                try:
                    self._receive(blob, file, progress)
                except FormatError:
                    if not resumed:
                        raise
                    self._receive(blob, file, progress)  # the old part may have been the bad one
            yield file

    def read(self, path: str) -> bytes | None:
        """Return a small file, or None if it is missing. It may change, so a retry starts over."""

        def attempt() -> bytes:
            data = bytearray()
            for chunk in retry.read_with_min_speed(self.store, path, 0, self.settings.timeout):
                data += chunk
                if len(data) > limits.INDEX_BYTES:
                    break
            return bytes(data)

        with self.in_use():
            try:
                data = retry.retrying(attempt, self.settings.timeout, self._retried)
            except NotFoundError:
                return None
            except ForbiddenError:
                self._retried = TransientError  # it may say so of each module that it lacks
                raise
            if path != store.PAGE and data[:200].lstrip().startswith(b"<"):
                raise FormatError(f"{path} is an HTML page", "it may be a login: check credentials")
            return data

    def ask(self, call: Callable[[], T]) -> T:
        """Return the result of a call to the store, with retries."""
        with self.in_use():
            return retry.retrying(call, self.settings.timeout)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Name this registry in the block's errors. Fail at once if it has just been down."""
        try:
            if self.store.remote and self.settings.offline:
                raise RegistryError("KERNELPKG_OFFLINE is set", "unset it, or use a local folder")
            if time.monotonic() < self._outage_ends:
                raise TransientError(self._outage.message, self._outage.hint)
            yield
        except (RegistryError, FormatError) as error:
            if isinstance(error, RegistryError) and error.registry == self.url:
                raise
            if isinstance(error, TransientError) and (now := time.monotonic()) > self._outage_ends:
                self._outage, self._outage_ends = error, now + _OUTAGE_SECONDS
            kind = type(error) if isinstance(error, RegistryError) else RegistryError
            named = kind(f"registry {self.url}: {error.message}", error.hint or _DAMAGED)
            named.registry = self.url
            raise named from None

    def _receive(self, blob: Blob, file: BinaryIO, progress: Progress) -> None:
        """Download the rest of a blob into `file` and rewind it. Empty it if its hash is wrong."""
        path = store.blob_path(blob)
        file.seek(0)
        digest = hashlib.file_digest(file, "sha256")  # type: ignore[call-overload]
        progress(size := file.tell())
        if size < blob.size:
            with closing(retry.resuming(self.store, path, size, self.settings.timeout)) as chunks:
                for chunk in chunks:
                    if (size := size + len(chunk)) > blob.size:
                        break
                    digest.update(chunk)
                    file.write(chunk)
                    file.flush()
                    progress(len(chunk))
        file.seek(0)
        if (size, digest.hexdigest()) != (blob.size, blob.sha256):
            file.truncate()
            raise FormatError(f"{path} does not have its recorded hash and size")
