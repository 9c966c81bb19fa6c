"""Free space in a writable layer. `scratch.discard` makes this safe beside running servers."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache.layers import walk_entries
from kernelpkg.cache.scratch import discard, sweep
from kernelpkg.files import list_folder
from kernelpkg.model.bundle import RECORD_NAME

# The names that kernelpkg gives its working files. Nothing else is touched, since the cache may
# have been put in a folder that has other uses.
_OURS = {
    "units": r"[0-9a-f]{64}\.(code|scans)",
    "downloads": r"[0-9a-f]{16}-[0-9a-f]{64}",
    "jobs": r"[0-9a-f]{32}",
    "logs": r".+-sm_\w+-[0-9a-f]{8}\.log",
    "failures": r"[0-9a-f]{64}",
    "locks": r"[0-9a-f]{32}-[0-9]+\.(lock|holder)",
}
_IDLE = 24 * 3600  # seconds after which a leftover may be deleted


class Item(NamedTuple):
    """`kind` is "bundle", "unit" (a compiled file that the farm may reuse) or "leftover"."""

    kind: str
    name: str
    path: Path
    size: int
    used: float


def survey(layer: Path) -> list[Item]:
    items = [_measure("bundle", name, path) for name, path in walk_entries(layer)]
    for folder, pattern in _OURS.items():
        kind = "unit" if folder == "units" else "leftover"
        names = (name for name in list_folder(layer / folder) if re.fullmatch(pattern, name))
        items += (_measure(kind, folder, layer / folder / name) for name in names)
    return items


def choose(
    items: Collection[Item], max_size: int | None, keep: Collection[str], now: float
) -> list[Item]:
    """Pick what to delete: old leftovers, then units, then bundles, least recently used first."""
    doomed = [item for item in items if item.kind == "leftover" and now - item.used > _IDLE]
    size = sum(item.size for item in items if item.kind != "leftover")
    spare = (i for i in items if i.kind != "leftover" and i.path.name.partition("+")[0] not in keep)
    for item in sorted(spare, key=lambda item: (item.kind == "bundle", item.used)):
        if max_size is None or size <= max_size:
            break
        doomed.append(item)
        size -= item.size
    return doomed


def remove(layer: Path, items: Collection[Item]) -> None:
    sweep(layer)
    for item in items:
        discard(layer, item.path)
        if item.kind == "bundle":
            with suppress(OSError):  # only if they are empty
                item.path.parent.rmdir()
                item.path.parent.parent.rmdir()


def _measure(kind: str, name: str, path: Path) -> Item:
    """Return an item's size and last use. A hit writes nothing, so this goes by access times."""
    size, used = 0, 0.0
    for file in _files(path):
        with suppress(OSError):
            status = os.lstat(file)
            size += status.st_size
            was_loaded = kind != "leftover" and not file.endswith(RECORD_NAME)
            used = max(used, status.st_mtime, status.st_atime if was_loaded else 0)
    return Item(kind, name, path, size, used or _changed(path))


def _changed(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except OSError:
        return 0


def _files(path: Path) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
    for folder, _, names in os.walk(path):
        yield from (f"{folder}/{name}" for name in names)
