"""Remember the serial and the yanks of the newest index seen, for each module and registry.

    seen/NAME/REGISTRY-SERIAL.json     the index's yanks; the suffix is .none if it had none

The highest serial in any layer counts. The serial is in the file's name, so that a slow process
cannot overwrite a newer yank with an older index.
"""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelpkg.cache.layers import Cache, module_folders
from kernelpkg.cache.scratch import write_in
from kernelpkg.errors import FormatError
from kernelpkg.files import list_folder, read_bounded, writing_to
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json, expect

if TYPE_CHECKING:
    from kernelpkg.model.yank import Yank


class _Note(NamedTuple):
    registry: str
    serial: int
    path: Path


def newest_serial(cache: Cache, name: str, registry: str) -> int:
    note = _newest(cache, name).get(_id_of(registry))
    return note.serial if note else 0


def yanks(cache: Cache, name: str, except_at: Collection[str] = ()) -> list["Yank"]:
    """Return the remembered yanks. Raise FormatError if a file of them is damaged."""
    skipped = set(map(_id_of, except_at))
    notes = (note for note in _newest(cache, name).values() if note.registry not in skipped)
    return [yank for note in notes if note.path.suffix == ".json" for yank in _read(note.path)]


def note_index(
    cache: Cache, name: str, registry: str, serial: int, yanked: Sequence["Yank"], seen_before: int
) -> None:
    """Record an index, and delete the notes up to `seen_before`, the serial known before it."""
    file = f"{_id_of(registry)}-{serial}.{'json' if yanked else 'none'}"
    document = {"registry": registry, "yanks": [yank.to_json() for yank in yanked]}
    data = codec.encode(document) if yanked else b""
    with suppress(KeyError, OSError):
        newest = _newest(cache, name)[_id_of(registry)].path
        if newest.name == file and read_bounded(newest, len(data)) == data:
            return  # so that a read-only cache needs no writable layer
    with writing_to(cache.writable):
        path = module_folders(cache.writable, "seen", name)[0] / file
        write_in(cache.writable, path, data, sync=bool(data))
        for note in _notes(cache.writable, name):
            is_stale = note.registry == _id_of(registry) and note.serial <= seen_before
            if is_stale and note.path != path:
                with suppress(OSError):
                    note.path.unlink()


def _read(path: Path) -> list["Yank"]:
    from kernelpkg.model.yank import Yank  # most hits have no yank to read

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
    for folder in module_folders(layer, "seen", name):
        for file in list_folder(folder):
            registry, _, serial = os.path.splitext(file)[0].partition("-")
            if serial.isdecimal():
                yield _Note(registry, int(serial), folder / file)


def _id_of(registry: str) -> str:
    return codec.digest_of(registry)[:16]
