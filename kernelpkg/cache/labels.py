"""Remember which bundles a registry lists as `name==version`, so that a hit reads no index.

`name==version` never finds a local build, since nothing shows that its sources are that version.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.names import check_digest, slug


class Labelled(NamedTuple):
    key: str
    arch: Arch | None


Label = Mapping[str, Labelled]  # by digest


def read_label(cache: Cache, name: str, version: str) -> Label:
    """Return a version's bundles, from the last layer that has a readable list of them."""

    def read(document: Json) -> Label:
        return {
            digest: Labelled(
                check_digest(expect(item["key"], str)), codec.optional(item, "arch", parse_arch)
            )
            for digest, item in codec.expect_table(document["bundles"], dict).items()
        }

    for layer in reversed(cache.layers):
        path = _folder(layer, name) / f"{version}.json"
        try:
            return codec.decode(read_bounded(path, limits.INDEX_BYTES), str(path), read)
        except (OSError, FormatError):
            continue
    return {}


def write_label(cache: Cache, name: str, version: str, label: Label) -> None:
    if read_label(cache, name, version) == label:
        return  # so that a read-only cache needs no writable layer
    bundles = {
        digest: {"key": key, "arch": arch and str(arch)} for digest, (key, arch) in label.items()
    }
    with writing_to(cache.writable):
        path = _folder(cache.writable, name) / f"{version}.json"
        write_atomically(path, codec.encode({"bundles": bundles}))


def versions_by_digest(cache: Cache, name: str) -> dict[str, list[str]]:
    files = {file for layer in cache.layers for file in list_folder(_folder(layer, name))}
    found: dict[str, list[str]] = {}
    for version, suffix in sorted(map(os.path.splitext, files)):
        for digest in read_label(cache, name, version) if suffix == ".json" else ():
            found.setdefault(digest, []).append(version)
    return found


def _folder(layer: Path, name: str) -> Path:
    return layer / "labels" / slug(name)
