"""Where the cache is: any number of read-only layers, and then one writable layer."""

import functools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import HostError
from kernelpkg.files import list_folder, make_folder
from kernelpkg.model import codec
from kernelpkg.model.names import slug, unslug
from kernelpkg.settings import Settings, default_cache

_HINT = "set KERNELPKG_CACHE to a folder that this user can write"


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
        private = self._temp.parent
        try:
            private.mkdir(0o700, exist_ok=True)
            if not _is_private(private):
                raise HostError(f"{problem}, and {private} is not private to this user", _HINT)
            _prepare(self._temp)
        except OSError as error:
            raise HostError(f"{problem}, nor is {private} ({error.strerror})", _HINT) from None
        log.warn_once(f"{problem}; anything new goes to the temporary cache {self._temp}")
        return self._temp

    def folder(self, *segments: str) -> Path:
        """Return a folder of the writable layer, creating it if necessary."""
        return make_folder(self.writable.joinpath(*segments))


def bundles_folder(layer: Path, name: str) -> Path:
    """Return the folder of a module's bundles, which are at KEY/DIGEST below it."""
    return layer / "bundles" / slug(name)


def walk_entries(layer: Path) -> Iterator[tuple[str, Path]]:
    """Yield the module name and the folder of each entry of a layer, damaged or not."""
    for name in map(unslug, list_folder(layer / "bundles")):
        top = bundles_folder(layer, name)
        for key in list_folder(top):
            for entry in list_folder(top / key):
                if re.fullmatch(r"[0-9a-f]{64}/[0-9a-f]{64}(\+.*)?", f"{key}/{entry}"):
                    yield name, top / key / entry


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
