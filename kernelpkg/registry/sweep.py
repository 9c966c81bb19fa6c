"""Delete the blobs that no index lists, once they have been out of use for a grace period.

A publisher uploads a blob before it lists it, so a blob that was written lately stays. A client or
a publisher may still act on an index that has since lost a bundle, so `hold` first names that
bundle's blobs in a file, and they stay until that file is old too.
"""

import re
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from kernelpkg.files import unique_name
from kernelpkg.model import codec
from kernelpkg.model.index import Listing
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.store import EMPTY_BLOB, Prunable, blob_path
from kernelpkg.threads import in_parallel

# The names that kernelpkg gives. Nothing else is touched, since the place may have other uses.
_BLOB_OR_DRAFT = re.compile(r"blobs/[0-9a-f]{2}/([0-9a-f]{64}\.zst|\.[0-9a-f]{16}\.tmp)")
_HOLD = re.compile(r"pruned/[0-9a-f]{16}\.json")


class Space(NamedTuple):
    """Bytes of blobs. Those `waiting` for the grace period to end are among those `remaining`."""

    freed: int
    waiting: int
    remaining: int


def paths_of(listings: Iterable[Listing]) -> set[str]:
    return {blob_path(blob) for item in listings for blob in (item.record, *item.blobs)}


def hold(registry: Registry, listings: Iterable[Listing]) -> None:
    """Start the grace period of these bundles' blobs. Call it before they leave their index."""
    data = codec.encode({"blobs": sorted(paths_of(listings))})
    registry.ask(partial(registry.store.swap, f"pruned/{unique_name()}.json", data, None))


def sweep(
    registry: Registry,
    files: Prunable,
    listed: set[str],
    held: set[str],
    cutoff: float,
    dry_run: bool,
) -> Space:
    """Delete each blob that is neither `listed` nor held, and was not written after `cutoff`.

    Take `cutoff` before reading the indexes for `listed`. `held` adds to the registry's holds.
    """
    holds = [f for f in registry.ask(partial(files.walk, "pruned")) if _HOLD.fullmatch(f.path)]
    in_force = (file.path for file in holds if file.written > cutoff)
    held = held.union(*in_parallel(partial(_held_by, registry), in_force, 8))
    found = registry.ask(partial(files.walk, "blobs"))
    blobs = [f for f in found if _BLOB_OR_DRAFT.fullmatch(f.path) and f.path != EMPTY_BLOB]
    unlisted = [file for file in blobs if file.path not in listed]
    due = [file for file in unlisted if file.path not in held and file.written <= cutoff]

    def delete(path: str) -> bool:
        return dry_run or registry.ask(partial(files.delete, path, cutoff))

    deleted = in_parallel(delete, (file.path for file in due), 8)
    in_parallel(delete, (file.path for file in holds if file.written <= cutoff), 8)
    freed = sum(file.size for file, is_gone in zip(due, deleted, strict=True) if is_gone)
    return Space(freed, sum(f.size for f in unlisted) - freed, sum(f.size for f in blobs) - freed)


def _held_by(registry: Registry, path: str) -> tuple[str, ...]:
    if (data := registry.read(path)) is None:
        return ()  # another prune has deleted it
    with registry.in_use():
        return codec.decode(data, path, lambda document: codec.expect_list(document["blobs"], str))
