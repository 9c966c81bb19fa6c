"""One unpacked bundle in a cache layer."""

import os
from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import FormatError, InputError
from kernelpkg.files import read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.bundle import RECORD_NAME, Bundle, Parts, parse_bundle
from kernelpkg.sources.hashing import hash_source

REPAIR = "`kernelpkg verify --remove` deletes it, and the next use gets it again"


class DamagedError(FormatError):
    """An entry has changed since it was installed."""


class Entry(NamedTuple):
    path: Path
    bundle: Bundle
    parts: Parts

    def damage(self) -> str | None:
        """Return the fault of the first damaged file, or None."""
        for name, file in self.bundle.files_in(self.parts).items():
            try:
                path = f"{self.path}/{name}"
                if os.stat(path).st_size != file.size or hash_source(path) != file.sha256:
                    return f"damaged: {name} does not have its recorded hash"
            except OSError as error:
                return f"damaged: cannot read {name}: {error.strerror}"
        return None

    def read(self, name: str) -> bytes:
        """Return a file's bytes, after checking those same bytes against the recorded hash."""
        file = self.bundle.files[name]
        try:
            data = read_bounded(self.path / name, file.size)
        except OSError as error:
            raise FormatError(f"cannot read {self.path / name}: {error.strerror}", REPAIR) from None
        if codec.sha256(data) != file.sha256:
            raise FormatError(f"{self.path / name} does not have its recorded hash", REPAIR)
        return data


def open_entry(path: Path) -> Entry:
    """Read an entry's `bundle.json`, and check it against the digest and key in its path."""
    digest, *archs = path.name.split("+")
    try:
        parts = frozenset({None, *parse_archs(archs)})
        record = read_bounded(path / RECORD_NAME, limits.RECORD_BYTES)
    except InputError:
        raise codec.UnknownFormatError("the folder's name is of an unknown format") from None
    except OSError as error:
        raise DamagedError(f"damaged: cannot read {RECORD_NAME}: {error.strerror}") from None
    if codec.sha256(record) != digest:
        raise DamagedError(f"damaged: {RECORD_NAME} does not have its recorded hash")
    bundle = parse_bundle(record)
    if bundle.key != path.parent.name:
        raise DamagedError("damaged: it is filed under another recipe's key")
    return Entry(path, bundle, parts)
