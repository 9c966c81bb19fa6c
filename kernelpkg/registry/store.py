"""The interface that every kind of registry implements, and the paths of a registry's files."""

import re
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Protocol

from kernelpkg.errors import RegistryError
from kernelpkg.model.index import Blob
from kernelpkg.model.names import slug

CATALOG = "catalog.json"
PAGE = "index.html"
CHUNK = 1 << 20

Chunks = Generator[bytes, None, None]


class NotFoundError(RegistryError):
    """The registry answers, and has no such file."""


class NoRegistryError(RegistryError):
    """The folder or repository does not exist. Publishing makes it."""


class TransientError(RegistryError):
    """Trying again may help, but not before `retry_after` seconds."""

    retry_after = 0.0


class Store(Protocol):
    url: str  # safe to show: it holds no credential
    remote: bool

    def read(self, path: str, start: int = 0) -> Chunks:
        """Yield a file's bytes from `start` on, as they arrive. Never retry."""

    def put(self, files: Mapping[str, Path]) -> None:
        """Upload files that are named by their content. Each appears whole or not at all."""

    def revision(self, path: str) -> str | None:
        """Return a token for a file's current state. Take it before reading the file."""

    def swap(self, path: str, data: bytes, revision: str | None) -> bool:
        """Replace a file atomically, unless it has changed since `revision`."""


def index_path(name: str) -> str:
    return f"index/{slug(name)}.json"


def blob_path(blob: Blob) -> str:
    return f"blobs/{blob.sha256[:2]}/{blob.sha256}.zst"


def redact(url: str) -> str:
    """Return a URL without its user, password and query, any of which may be a credential."""
    if not url.lower().startswith("hf://"):  # there, @ introduces a revision
        url = re.sub(r"://[^?]*@", "://", url)
    return url.partition("?")[0].rstrip("/")
