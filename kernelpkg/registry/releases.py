"""The rules of `kernelpkg diff` and `yank`."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model.host import Target
from kernelpkg.model.index import Index
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.yank import Yank
from kernelpkg.registry.writer import Writer

CHANGES = ("reused", "rebuilt", "added", "dropped")


class Change(NamedTuple):
    """How one module changed on one target. `old` and `new` are its versions."""

    change: str
    name: str
    target: Target
    old: str | None
    new: str | None


def compare(old: Iterable[Pin], new: Iterable[Pin]) -> list[Change]:
    cells: dict[tuple[str, Target], tuple[list[Pin], list[Pin]]] = {}
    for side, pins in enumerate((old, new)):
        for pin in pins:
            cells.setdefault((pin.name, pin.target), ([], []))[side].append(pin)

    def labels(pins: list[Pin]) -> str | None:
        return ", ".join(sorted({pin.version for pin in pins})) or None

    def change(before: list[Pin], after: list[Pin]) -> str:
        if not (before and after):
            return "added" if after else "dropped"
        reused = {pin.digest for pin in after} <= {pin.digest for pin in before}
        return "reused" if reused else "rebuilt"

    changes = (Change(change(*pins), *cell, *map(labels, pins)) for cell, pins in cells.items())
    return sorted(changes, key=lambda item: (item.name, str(item.target)))


def apply_yank(writer: Writer, name: str, yank: Yank, undo: bool) -> None:
    """Add a yank to a module's index, or with `undo`, remove it."""
    registry = writer.registry

    def change(index: Index) -> Index:
        if yank.version not in index.versions:
            known = f"published versions: {', '.join(index.versions) or 'none'}"
            hint = known if index.versions else registry.suggest(name) or known
            raise InputError(f"{name}=={yank.version} is not published there", hint)
        if undo:
            return index.without_yank(yank)
        distinct = {listing.sources_id: listing for listing in index.labelled(yank.version)}
        records = (registry.record(name, listing) for listing in distinct.values())
        return index.with_yank(functools.reduce(Yank.including, records, yank))

    registry.names()  # raises for a mistyped registry, which `update` would create
    writer.update(name, change)
    writer.finish()
