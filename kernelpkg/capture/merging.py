"""Lay a recording out as a version of an APP, on top of an earlier version."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture import keys
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.entries import by_entry
from kernelpkg.capture.folder import walk
from kernelpkg.capture.on_disk import read_on_disk
from kernelpkg.model import codec
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.sources import recorded, shipped
from kernelpkg.sources.hashing import hash_source

_KEYS = f"files/{keys.FILE_NAME}"


class Part(NamedTuple):
    """One module of a recording. Two are the same module if their folders have the same name."""

    folder: str  # in the version
    files: Mapping[str, Path]  # by their paths in that folder
    adapter: CacheAdapter | None  # None for a module that is not a cache
    requires: Mapping[str, str]


def read_part(manifest: Path, out: Path, adapters: Sequence[CacheAdapter]) -> Part:
    """Return the module that `record` wrote into `out` with this manifest."""
    top = out / manifest.relative_to(out).parts[0]
    files = {name: top / name for name in walk(top)}
    name = top.name.partition("+")[0][:100]
    if cache := read_on_disk(manifest, adapters):
        identity = codec.digest_of([cache.name, dict(cache.requires)])
        return Part(f"{name}+{identity[:12]}", files, cache.adapter, cache.requires)
    notes = manifest.with_name(recorded.FILE_NAME)
    own = {n: hash_source(str(path)) for n, path in files.items() if path != notes}
    mark = shipped.MARK * shipped.is_recorded_as_shipped(manifest)
    return Part(f"{name}+{codec.digest_of(own)[:12]}{mark}", files, None, {})


def additions(parts: Sequence[Part], earlier: Mapping[str, Path]) -> dict[str, Path]:
    """Return the files to add to a version that holds `earlier`, by their paths in it.

    The first entry of a name stays, since pods that compile the same thing may differ in bytes.
    It gives way only to one that extends it.
    """
    added: dict[str, Path] = {}
    for part in parts:
        files = {f"{part.folder}/{name}": path for name, path in part.files.items()}
        if earlier.keys().isdisjoint(files):
            added |= files
        elif part.adapter:
            top = f"{part.folder}/files/"
            theirs = {n.removeprefix(top): p for n, p in earlier.items() if n.startswith(top)}
            held = by_entry(part.adapter, theirs)
            own = {
                n.removeprefix("files/"): part.files[n]
                for n in part.files.keys() - {FILE_NAME, _KEYS}
            }
            for entry, members in by_entry(part.adapter, own).items():
                if _extends(members, held.get(entry, {}), part.adapter):
                    added |= {top + name: path for name, path in members.items()}
    return added


def _extends(new: Mapping[str, Path], old: Mapping[str, Path], adapter: CacheAdapter) -> bool:
    """Return True if the entry `new` has more than `old`: files, bytes at an end, or results.

    An entry may have been pushed while its tool was writing it, and a tuner adds to its one file.
    """
    if new.keys() != old.keys():
        return new.keys() > old.keys()
    for name in new:
        ours, theirs = new[name].read_bytes(), old[name].read_bytes()
        if ours != theirs and ours.startswith(theirs):
            return True
        with suppress(ValueError):
            if adapter.is_tuning and {*_keys(json.loads(ours))} > {*_keys(json.loads(theirs))}:
                return True
    return False


def _keys(value: object) -> Iterator[tuple[str, ...]]:
    """Yield the path of each key in nested JSON objects."""
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield (key,)
        yield from ((key, *path) for path in _keys(inner))
