"""A recorded cache in a local folder. It is seeded from there, with no copy in kernelpkg's cache.

A bundle of it would hold the same files, so hashing them or asking a registry would gain nothing.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture.adapter import CacheAdapter, adapter_for
from kernelpkg.capture.survey import survey
from kernelpkg.errors import InputError
from kernelpkg.files import read_users_file
from kernelpkg.model import limits, user_toml
from kernelpkg.model.bundle import File
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.model.manifest import parse_manifest


class OnDisk(NamedTuple):
    name: str
    adapter: CacheAdapter
    requires: Mapping[str, str]
    top: Path  # the folder of its files

    def mismatch(self, hosts: Sequence[Host]) -> InputError | None:
        """Return an error if it was recorded for none of these hosts."""
        reasons = [why_not("files", Target(), self.requires, host) for host in hosts]
        if all(reasons):
            return InputError(str(reasons[0]), "record it again on a host like this one")
        return None

    def files(self) -> dict[str, File]:
        """Return its files by path, with their sizes and no hashes."""
        try:
            found = survey(self.top, is_strict=True)
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
        return {path: File("", size) for path, (size, _, _, _) in found.items()}


def read_on_disk(path: Path, adapters: Sequence[CacheAdapter]) -> OnDisk | None:
    """Return the recorded cache that a manifest describes, or None if it is anything else."""
    try:
        manifest = parse_manifest(
            user_toml.parse_toml(read_users_file(path, limits.MANIFEST_BYTES))
        )
    except InputError:
        return None  # loading it as a module names the fault
    adapter = adapter_for(manifest.name, (), adapters)
    if adapter and manifest.kind == "files" and manifest.sources == ("files",):
        return OnDisk(manifest.name, adapter, manifest.requires, path.absolute().parent / "files")
    return None
