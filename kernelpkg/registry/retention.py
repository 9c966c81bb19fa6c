"""The rules for which of a registry's bundles `prune` keeps. There is no I/O here."""

from collections.abc import Collection

from packaging.version import InvalidVersion, Version

from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin


def unordered_labels(index: Index) -> list[str]:
    """Return the labels that are not version numbers. With any, the newest is not known."""
    return [label for label in index.versions if _rank(label) is None]


def outdated(index: Index, count: int) -> list[Listing]:
    """Return the bundles that are older than the `count` newest versions for their kind of host.

    A yanked bundle is not counted, since hosts take an older one. Nor is it ever outdated: its
    listing ties the yank to its sources, and lets the yank be undone.
    """
    if unordered_labels(index):
        return []
    yanks = index.yanks_by_sources()
    kinds: dict[object, list[tuple[Version, Listing]]] = {}
    for listing in index.bundles:
        ranks = [rank for label in listing.versions if (rank := _rank(label))]
        if ranks and not yanks[listing.sources_id]:
            kind = listing.target, frozenset(listing.requires.items())
            kinds.setdefault(kind, []).append((max(ranks), listing))
    found: list[Listing] = []
    for ranked in kinds.values():
        oldest_kept = sorted({rank for rank, _ in ranked})[-count:][0]
        found += (listing for rank, listing in ranked if rank < oldest_kept)
    return found


class Needs:
    """The bundles that lock files and the versions of APPs ask for."""

    def __init__(self, locked: Collection[Pin], members: Collection[Pin]) -> None:
        self._digests = {pin.digest for pin in (*locked, *members)}
        self._labels = {(pin.name, pin.version) for pin in members}  # a pod finds them by label

    def cover(self, name: str, listing: Listing) -> bool:
        labels = ((name, label) for label in listing.versions)
        return listing.digest in self._digests or not self._labels.isdisjoint(labels)


def _rank(label: str) -> Version | None:
    """Return a label's place among versions. What follows a + tells builds apart, in no order."""
    try:
        return Version(label.partition("+")[0])
    except InvalidVersion:
        return None
