"""One unpacked bundle, in a cache layer or vendored beside a manifest.

    module.toml
    module.bundles/sm_90a-cu13.0-DIGEST/     bundle.json and the bundle's files

That layout is one that a wheel keeps: short names, and no link, dot-file or empty folder. Its
bundles share no file, so the folders that several machines have built can be copied together.
"""

import os
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.errors import FormatError, InputError
from kernelpkg.files import list_folder, read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.bundle import RECORD_NAME, Bundle, Parts, parse_bundle
from kernelpkg.model.refs import Roots
from kernelpkg.sources.hashing import hash_source
from kernelpkg.sources.local import Sources

REPAIR = "`kernelpkg verify --remove` deletes it, and the next use gets it again"
REINSTALL = "install its package again or, as its author, run `kernelpkg build --vendor` again"

_DIGITS = 16  # of the digest, in a vendored bundle's name


class DamagedError(FormatError):
    """An entry has changed since it was installed."""


class Entry(NamedTuple):
    path: Path
    bundle: Bundle
    parts: Parts
    roots: Roots = MappingProxyType({})  # those of the local sources that it was matched with

    @property
    def is_vendored(self) -> bool:
        return bool(vendored_digest(self.path.name))

    @property
    def repair(self) -> str:
        """The remedy for damage to it."""
        return REINSTALL if self.is_vendored else REPAIR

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
            message = f"cannot read {self.path / name}: {error.strerror}"
            raise FormatError(message, self.repair) from None
        if codec.sha256(data) != file.sha256:
            raise FormatError(f"{self.path / name} does not have its recorded hash", self.repair)
        return data


def vendored_name(bundle: Bundle) -> str:
    return f"{str(bundle.target).replace(' ', '-')}-{bundle.digest[:_DIGITS]}"


def vendored_digest(name: str) -> str | None:
    """Return the start of the digest in a vendored bundle's name, or None for any other name."""
    digits = name.rpartition("-")[2]
    is_digest = len(digits) == _DIGITS and not digits.strip("0123456789abcdef")
    return digits if is_digest and name.startswith(("sm_", "any-")) else None


def vendored_folders(sources: Sources | None) -> list[Path]:
    """Return the folder of each of a module's vendored bundles, whatever its state."""
    top = sources.vendored if sources else ""
    return [Path(top, name) for name in list_folder(top) if vendored_digest(name)] if top else []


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
    start = vendored_digest(path.name)
    if codec.sha256(record)[: len(start) if start else None] != (start or digest):
        raise DamagedError(f"damaged: {RECORD_NAME} does not have its recorded hash")
    bundle = parse_bundle(record)
    if start:
        return Entry(path, bundle, bundle.parts)
    if bundle.key != path.parent.name:
        raise DamagedError("damaged: it is filed under another recipe's key")
    return Entry(path, bundle, parts)
