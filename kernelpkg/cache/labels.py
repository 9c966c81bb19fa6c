"""Remember which bundles a registry lists as `name==version`, so that a hit reads no index.

`name==version` never finds a local build, since nothing shows that its sources are that version.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from kernelpkg.cache.layers import Cache, module_folders
from kernelpkg.cache.scratch import write_in
from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder, read_bounded, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.names import check_digest


class Labelled(NamedTuple):
    key: str
    arch: Arch | None


class Numbered(NamedTuple):
    key: str
    number: int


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

    folders = (f for layer in reversed(cache.layers) for f in module_folders(layer, "labels", name))
    for path in (folder / f"{version}.json" for folder in folders):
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
        path = module_folders(cache.writable, "labels", name)[0] / f"{version}.json"
        write_in(cache.writable, path, codec.encode({"bundles": bundles}))


def versions_by_digest(cache: Cache, name: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for version in _versions(cache, name):
        for digest in read_label(cache, name, version):
            found.setdefault(digest, []).append(version)
    return found


def numbered(cache: Cache, name: str) -> dict[str, Numbered]:
    """Return, by digest, the bundles whose versions are numbers, as an APP's are."""
    return {
        digest: Numbered(item.key, int(version))
        for version in sorted(filter(str.isdecimal, _versions(cache, name)), key=int)
        for digest, item in read_label(cache, name, version).items()
    }


def _versions(cache: Cache, name: str) -> list[str]:
    files = {file for folder in cache.folders_of("labels", name) for file in list_folder(folder)}
    return [stem for stem, suffix in sorted(map(os.path.splitext, files)) if suffix == ".json"]
