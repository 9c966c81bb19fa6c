"""What the cache keeps of registries' indexes, so that a hit never has to read one."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.index import Index, Yank
from kernelpkg.model.names import check_digest, slug
from kernelpkg.model.resolve import YankedSources

T = TypeVar("T")


def labelled(cache: Cache, name: str, version: str) -> dict[str, str]:
    """The recipe key of each bundle, by digest, that a registry lists as `name==version`.

    A local build leaves no label: nothing vouches that its sources are that version.
    """

    def read(document: Json) -> dict[str, str]:
        bundles = codec.expect_table(document["bundles"], str)
        return {digest: check_digest(key) for digest, key in bundles.items()}

    files = (layer / "labels" / slug(name) / f"{version}.json" for layer in reversed(cache.layers))
    return next(filter(None, (_load(file, read) for file in files)), {})


def versions_by_digest(cache: Cache, name: str) -> dict[str, list[str]]:
    files = {file for layer in cache.layers for file in list_folder(layer / "labels" / slug(name))}
    found: dict[str, list[str]] = {}
    for version in sorted(file.removesuffix(".json") for file in files if file.endswith(".json")):
        for digest in labelled(cache, name, version):
            found.setdefault(digest, []).append(version)
    return found


def note_label(cache: Cache, name: str, version: str, keys_by_digest: dict[str, str]) -> None:
    _store(cache, Path("labels", slug(name), f"{version}.json"), {"bundles": keys_by_digest})


def yanks(cache: Cache, name: str, except_at: Iterable[str] = ()) -> list[YankedSources]:
    skipped = set(map(_file_for, except_at))
    known = _registry_notes(cache, name)
    return [yanked for file in known if file not in skipped for yanked in known[file][1]]


def newest_serial(cache: Cache, name: str, registry: str) -> int:
    """The serial of the newest index of `name` that this machine has seen at `registry`."""
    return _registry_notes(cache, name).get(_file_for(registry), (0, []))[0]


def note_index(cache: Cache, registry: str, index: Index, yanked: Iterable[YankedSources]) -> None:
    document = {
        "registry": registry,
        "serial": index.serial,
        "yanks": [y.yank.to_json() | {"key": y.key, "files": dict(y.files)} for y in yanked],
    }
    _store(cache, Path("seen", slug(index.name), _file_for(registry)), document)


def _file_for(registry: str) -> str:
    return f"{codec.digest_of(registry)[:16]}.json"


def _registry_notes(cache: Cache, name: str) -> dict[str, tuple[int, list[YankedSources]]]:
    """For each registry, the newest note in any layer: a later index can undo a yank."""

    def read(document: Json) -> tuple[int, list[YankedSources]]:
        return expect(document["serial"], int), [
            YankedSources(
                Yank.from_json(y), expect(y["key"], str), codec.expect_table(y["files"], str)
            )
            for y in codec.expect_list(document["yanks"], dict)
        ]

    newest: dict[str, tuple[int, list[YankedSources]]] = {}
    for layer in cache.layers:
        folder = layer / "seen" / slug(name)
        for file in list_folder(folder):
            note = _load(folder / file, read) if file.endswith(".json") else None
            if note and (file not in newest or note[0] >= newest[file][0]):
                newest[file] = note
    return newest


def _load(path: Path, read: Callable[[Json], T]) -> T | None:
    """A note that is missing or damaged says nothing; the next download writes it again."""
    try:
        return codec.decode(read_bounded(path, limits.INDEX_BYTES), str(path), read)
    except (OSError, FormatError):
        return None


def _store(cache: Cache, relative: Path, document: Json) -> None:
    data = codec.encode(document)
    for layer in reversed(cache.layers):
        try:
            if read_bounded(layer / relative, len(data)) == data:
                return  # so that a baked, read-only cache needs no writable one beside it
            break
        except OSError:
            continue
    with writing_to(cache.writable):
        write_atomically(cache.writable / relative, data)
