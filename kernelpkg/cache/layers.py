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

_USE_ANOTHER = "set KERNELPKG_CACHE to a folder that this user can write"


class Cache:
    """Making one touches nothing. Only `writable` creates folders, and a hit never asks for it."""

    def __init__(self, settings: Settings) -> None:
        self.read_only = settings.path
        self.preferred = settings.cache or default_cache()
        self.patience = settings.timeout
        private = Path(os.environ.get("TMPDIR") or "/tmp").absolute() / f"kernelpkg-{os.geteuid()}"
        self._temp = private / codec.sha256(os.fsencode(self.preferred or ""))[:16]

    @property
    def own_layers(self) -> list[Path]:
        """The layers that this user may have written, which `gc` and `verify` may change."""
        layers = [self.preferred] if self.preferred else []
        if _is_private(self._temp.parent) and self._temp.is_dir():
            layers.append(self._temp)
        return layers

    @property
    def layers(self) -> list[Path]:
        """Every layer, in the order of search."""
        return list(dict.fromkeys([*self.read_only, *self.own_layers]))

    @functools.cached_property
    def writable(self) -> Path:
        problem = "this user has no home folder"
        if self.preferred:
            try:
                return _prepare(self.preferred)
            except OSError as error:
                problem = f"the cache {self.preferred} is not writable ({error.strerror})"
        try:
            self._temp.parent.mkdir(0o700, exist_ok=True)
            if not _is_private(self._temp.parent):
                raise HostError(
                    f"{problem}, and {self._temp.parent} is not private to this user", _USE_ANOTHER
                )
            _prepare(self._temp)
        except OSError as error:
            raise HostError(
                f"{problem}, nor is {self._temp.parent} ({error.strerror})", _USE_ANOTHER
            ) from None
        log.warn_once(f"{problem}; anything new goes to the temporary cache {self._temp}")
        return self._temp

    def folder(self, *segments: str) -> Path:
        """A folder of the writable layer, made if need be."""
        return make_folder(self.writable.joinpath(*segments))


def bundles_folder(layer: Path, name: str) -> Path:
    """Holds a folder for each recipe key, which holds a folder for each bundle."""
    return layer / "bundles" / slug(name)


def walk_entries(layer: Path) -> Iterator[tuple[str, Path]]:
    """The module name and the folder of every entry of a layer, whole or not."""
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
    """Anyone can make a folder in /tmp, and bundles are code: trust only one that is ours alone."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return status.st_uid == os.geteuid() and status.st_mode == stat.S_IFDIR | 0o700
