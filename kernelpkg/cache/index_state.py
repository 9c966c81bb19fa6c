"""The newest index that this machine has seen of each module at each registry, and its yanks.

    seen/NAME/REGISTRY-SERIAL.none     that index had no yanks
    seen/NAME/REGISTRY-SERIAL.json     its yanks

The highest serial in any layer counts. It is in the name, so a slow process that writes what it
read a while ago cannot undo a later yank.
"""

import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.names import slug
from kernelpkg.model.yank import Yank


class _Note(NamedTuple):
    registry: str
    serial: int
    path: Path


def newest_serial(cache: Cache, name: str, registry: str) -> int:
    note = _newest(cache, name).get(_id_of(registry))
    return note.serial if note else 0


def yanks(cache: Cache, name: str, except_at: Collection[str] = ()) -> list[Yank]:
    """Raises FormatError if a note of yanks is damaged: then nothing is known to be safe."""
    skipped = set(map(_id_of, except_at))
    notes = (note for note in _newest(cache, name).values() if note.registry not in skipped)
    return [yank for note in notes if note.path.suffix == ".json" for yank in _read(note.path)]


def note_index(
    cache: Cache, name: str, registry: str, serial: int, yanked: Collection[Yank], seen_before: int
) -> None:
    """`seen_before` is the newest serial from before the read. Notes up to it are replaced."""
    file = f"{_id_of(registry)}-{serial}.{'json' if yanked else 'none'}"
    document = {"registry": registry, "yanks": [yank.to_json() for yank in yanked]}
    data = codec.encode(document) if yanked else b""
    with suppress(KeyError, OSError):
        newest = _newest(cache, name)[_id_of(registry)].path
        if newest.name == file and read_bounded(newest, len(data)) == data:
            return  # so that a baked, read-only cache needs no writable one beside it
    with writing_to(cache.writable):
        write_atomically(cache.writable / "seen" / slug(name) / file, data, sync=bool(data))
        for note in _notes(cache.writable, name):
            is_stale = note.registry == _id_of(registry) and note.serial <= seen_before
            if is_stale and note.path.name != file:
                note.path.unlink(missing_ok=True)


def _read(path: Path) -> list[Yank]:
    def read(document: Json) -> list[Yank]:
        origin = f"seen at {expect(document['registry'], str)}, and noted in {path}"
        found = map(Yank.from_json, codec.expect_list(document["yanks"], dict))
        return [yank._replace(remembered=origin) for yank in found]

    try:
        return codec.decode(read_bounded(path, limits.INDEX_BYTES), str(path), read)
    except (OSError, FormatError):
        hint = "delete that file; the next download writes it again"
        raise FormatError(f"it may be yanked: {path} cannot be read", hint) from None


def _newest(cache: Cache, name: str) -> dict[str, _Note]:
    notes = [note for layer in cache.layers for note in _notes(layer, name)]
    return {note.registry: note for note in sorted(notes, key=lambda note: note.serial)}


def _notes(layer: Path, name: str) -> Iterator[_Note]:
    folder = layer / "seen" / slug(name)
    for file in list_folder(folder):
        registry, _, serial = os.path.splitext(file)[0].partition("-")
        if serial.isdecimal():
            yield _Note(registry, int(serial), folder / file)


def _id_of(registry: str) -> str:
    return codec.digest_of(registry)[:16]
