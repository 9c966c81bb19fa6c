"""The interface that every kind of registry implements, and the paths of a registry's files."""

import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable
from urllib.parse import SplitResult, urlsplit

from kernelpkg.errors import RegistryError
from kernelpkg.model.codec import sha256
from kernelpkg.model.index import Blob
from kernelpkg.model.names import slug

CATALOG = "catalog.json"
PAGE = "index.html"
EMPTY_BLOB = f"blobs/{sha256(b'')[:2]}/{sha256(b'')}.zst"  # in no index; a test of write access
CHUNK = 1 << 20

Chunks = Generator[bytes, None, None]


class NotFoundError(RegistryError):
    """The registry answers, and has no such file."""


class NoRegistryError(RegistryError):
    """The folder or repository does not exist. Publishing makes it."""


class RetryableError(RegistryError):
    """Trying again may help, but not before `retry_after` seconds."""

    retry_after = 0.0


class TransientError(RetryableError):
    """The registry is unreachable or busy. If that lasts, it holds for every file."""


class ForbiddenError(RetryableError):
    """A 403. A CDN may send one in passing, and a bucket sends one for a file that it lacks."""


class Store(Protocol):
    url: str  # safe to show: it holds no credential
    remote: bool

    def read(self, path: str, start: int = 0) -> Chunks:
        """Yield a file's bytes from `start` on, as they arrive. Never retry."""

    def check_writable(self) -> None:
        """Create the registry if it is missing. Raise if this user cannot publish here."""

    def put(self, files: Mapping[str, Path]) -> None:
        """Upload files that are named by their content. Each appears whole or not at all."""

    def revision(self, path: str) -> str | None:
        """Return a token for a file's current state. Take it before reading the file."""

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        """Replace a file atomically, unless it has changed since `revision`."""


@runtime_checkable
class Repository(Protocol):
    """A store that counts its commits against a quota. Its revision covers all its files."""

    def commit(self, files: Mapping[str, Path | bytes], revision: str | None) -> bool:
        """Replace several files at once, unless any file has changed since `revision`."""


class Stored(NamedTuple):
    path: str
    size: int
    written: float  # by the store's clock


@runtime_checkable
class Prunable(Protocol):
    """A store that can list its files, and frees space when one is deleted."""

    def now(self) -> float:
        """Return the time by the clock that dates the files."""

    def walk(self, folder: str) -> list[Stored]:
        """Return every file below a folder, which may be missing. Raise rather than omit one."""

    def delete(self, path: str, cutoff: float) -> bool:
        """Delete a file, unless it was written after `cutoff`. Return True if it is gone."""


def index_path(name: str) -> str:
    return f"index/{slug(name)}.json"


def blob_path(blob: Blob) -> str:
    return f"blobs/{blob.sha256[:2]}/{blob.sha256}.zst"


def split_url(url: str) -> SplitResult | None:
    """Return a URL's parts, or None if it is malformed.

    An @ after the host is malformed, except in the value of a query: it may be the end of a
    password that holds a / ? or #, whose start was taken for the host.
    """
    try:
        parts = urlsplit(url)
        query = re.sub("=[^&]*", "", parts.query) if parts.path else parts.query
        is_stray = "@" in parts.path + query + parts.fragment
        return parts if parts.hostname and parts.port != 0 and not is_stray else None
    except ValueError:
        return None


def redact(url: str) -> str:
    """Return a URL without its user, password and query, any of which may be a credential.

    Of a malformed URL only the scheme is left, since there is no telling where its password ends.
    """
    scheme, is_url, rest = url.partition("://")
    if not is_url or scheme.lower() == "file" or re.fullmatch(r"(?i:hf)://[\w./-]+/[^:]+", url):
        return url.rstrip("/")  # in a Hub's URL, @ introduces a revision
    if not split_url(url):
        return f"{scheme if scheme.isalnum() else ''}://..."
    return f"{scheme}://{rest.partition('?')[0].rpartition('@')[2]}".rstrip("/")
