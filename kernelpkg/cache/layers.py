"""Where the cache is: any number of read-only layers, and then one writable layer."""

import functools
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import FormatError, HostError
from kernelpkg.files import list_folder, make_folder, read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import RECORD_NAME, parse_bundle
from kernelpkg.model.names import slug, unslug
from kernelpkg.settings import Settings, default_cache

_HINT = "set KERNELPKG_CACHE to a folder that this user can write"
_LONGEST_SEGMENT = 143  # eCryptfs allows no more
_KEPT = 100  # characters of a longer name, which a hash of the whole follows


class Cache:
    """The cache's layers. Only `writable` and `folder` create anything, and a hit uses neither."""

    def __init__(self, settings: Settings) -> None:
        self.read_only = settings.path
        self.preferred = settings.cache or default_cache()
        self.patience = settings.timeout
        temp = next(filter(os.path.isdir, [os.environ.get("TMPDIR", "")]), "/tmp")
        private = Path(temp).absolute() / f"kernelpkg-{os.geteuid()}"
        self._temp = private / codec.sha256(os.fsencode(self.preferred or ""))[:16]

    @property
    def own_layers(self) -> list[Path]:
        """Return the layers that this user may have written, which `gc` and `verify` may change."""
        layers = [self.preferred] if self.preferred else []
        if _is_private(self._temp.parent) and self._temp.is_dir():
            layers.append(self._temp)
        return layers

    @property
    def layers(self) -> list[Path]:
        """Return every layer, in search order."""
        return list(dict.fromkeys([*self.read_only, *self.own_layers]))

    @functools.cached_property
    def writable(self) -> Path:
        problem = "this user has no home folder"
        if self.preferred:
            try:
                return _prepare(self.preferred)
            except OSError as error:
                problem = f"the cache {self.preferred} is not writable ({error.strerror})"
        layer = self.temporary(problem)
        log.warn_once(f"{problem}; anything new goes to the temporary cache {layer}")
        return layer

    def temporary(self, problem: str) -> Path:
        """Return this user's layer in TMPDIR, creating it. `problem` says why it is needed."""
        private = self._temp.parent
        try:
            private.mkdir(0o700, exist_ok=True)
            if not _is_private(private):
                raise HostError(f"{problem}, and {private} is not private to this user", _HINT)
            return _prepare(self._temp)
        except OSError as error:
            message = f"{problem}, and {private} cannot be written ({error.strerror})"
            raise HostError(message, _HINT) from None

    def folders_of(self, kind: str, name: str) -> list[Path]:
        """Return a module's folders in every layer, in search order."""
        return [folder for layer in self.layers for folder in module_folders(layer, kind, name)]

    def folder(self, *segments: str) -> Path:
        """Return a folder of the writable layer, creating it if necessary."""
        return make_folder(self.writable.joinpath(*segments))


def segments_of(name: str) -> list[str]:
    """Return a module's name as a path segment, and then as older releases wrote a long one."""
    whole = slug(name)
    if len(whole) <= _LONGEST_SEGMENT:
        return [whole]
    return [f"{whole[:_KEPT]}={codec.digest_of(name)[:32]}", whole]


def module_folders(layer: Path, kind: str, name: str) -> list[Path]:
    """Return the folders that may hold a module's bundles, labels or notes. Write to the first."""
    return [layer / kind / segment for segment in segments_of(name)]


def walk_entries(layer: Path) -> Iterator[tuple[str, Path]]:
    """Yield the module name and the folder of each entry of a layer, damaged or not."""
    for segment in list_folder(layer / "bundles"):
        top = layer / "bundles" / segment
        for key in list_folder(top):
            for entry in list_folder(top / key):
                if re.fullmatch(r"[0-9a-f]{64}/[0-9a-f]{64}(\+.*)?", f"{key}/{entry}"):
                    yield _name_of(segment, top / key / entry), top / key / entry


def _name_of(segment: str, entry: Path) -> str:
    if "=" in segment:  # only the record has the whole of a long name
        with suppress(OSError, FormatError):
            return parse_bundle(read_bounded(entry / RECORD_NAME, limits.RECORD_BYTES)).name
    return unslug(segment)


def _prepare(layer: Path) -> Path:
    scratch = make_folder(layer / "tmp")
    if not os.access(scratch, os.W_OK, effective_ids=True):
        raise PermissionError(0, "read-only, or owned by another user")
    return layer


def _is_private(folder: Path) -> bool:
    """Return True if only this user can use `folder`. Anyone could have made it in /tmp."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and status.st_mode == stat.S_IFDIR | 0o700
