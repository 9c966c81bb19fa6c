"""Lay a recording out as a version of an APP, on top of an earlier version."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture import keys
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.entries import by_entry
from kernelpkg.capture.folder import walk
from kernelpkg.capture.on_disk import read_on_disk
from kernelpkg.model import codec
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.sources import recorded
from kernelpkg.sources.hashing import hash_source

_KEYS = f"files/{keys.FILE_NAME}"


class Part(NamedTuple):
    """One module of a recording. Two are the same module if their folders have the same name."""

    folder: str  # in the version
    files: Mapping[str, Path]  # by their paths in that folder
    adapter: CacheAdapter | None  # None for a JIT's module
    requires: Mapping[str, str]


def read_part(manifest: Path, adapters: Sequence[CacheAdapter]) -> Part:
    """Return the module that `record` wrote with this manifest."""
    files = {name: manifest.parent / name for name in walk(manifest.parent)}
    name = manifest.parent.name.partition("+")[0][:100]
    if cache := read_on_disk(manifest, adapters):
        identity = codec.digest_of([cache.name, dict(cache.requires)])
        return Part(f"{name}+{identity[:12]}", files, cache.adapter, cache.requires)
    own = {n: hash_source(str(path)) for n, path in files.items() if n != recorded.FILE_NAME}
    return Part(f"{name}+{codec.digest_of(own)[:12]}", files, None, {})


def additions(parts: Sequence[Part], earlier: Sequence[str]) -> dict[str, Path]:
    """Return the files to add to a version that holds the paths `earlier`, by their paths in it.

    The first entry of a name stays, since pods that compile the same thing may differ in bytes.
    It gives way only to one with more files: it was then taken while its tool was writing it.
    """
    present = set(earlier)
    added: dict[str, Path] = {}
    for part in parts:
        files = {f"{part.folder}/{name}": path for name, path in part.files.items()}
        if f"{part.folder}/{FILE_NAME}" not in present:
            added |= files
        elif part.adapter:
            top = f"{part.folder}/files/"
            held = by_entry(
                part.adapter, {p.removeprefix(top): p for p in present if p.startswith(top)}
            )
            own = {
                n.removeprefix("files/"): part.files[n]
                for n in part.files.keys() - {FILE_NAME, _KEYS}
            }
            for entry, members in by_entry(part.adapter, own).items():
                if members.keys() > held.get(entry, {}).keys():
                    added |= {top + name: path for name, path in members.items()}
    return added
