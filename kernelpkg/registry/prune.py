"""Remove old bundles from a registry's indexes, and then the blobs that no index lists.

Each step leaves a valid registry: an APP's versions go before their modules, and a listing before
its blobs. An index is never deleted, since it holds the serial and the yanks.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.errors import InputError, RegistryError
from kernelpkg.model import app, names
from kernelpkg.model.identity import summarise
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin
from kernelpkg.registry import retention, sweep
from kernelpkg.registry.store import Prunable, index_path
from kernelpkg.registry.trust import Envelope
from kernelpkg.registry.writer import Writer
from kernelpkg.threads import in_parallel

Bundles = dict[str, list[Listing]]  # by module

_MOVE = (
    "copy what is in use with `kernelpkg mirror APP --lock FILE --registry OLD --to NEW --key FILE`"
    ", move the clients to NEW, and delete the old repository"
)


class Pruned(NamedTuple):
    removed: Bundles
    space: sweep.Space
    errors: list[RegistryError]  # one for each index that is left as it was for want of a key


class Pruner:
    """Keeps the bundles of `locked`, and `count` versions for each kind of host, or else all."""

    def __init__(self, writer: Writer, count: int | None, locked: Collection[Pin]) -> None:
        self._registry = writer.registry
        if not isinstance(files := self._registry.store, Prunable):
            url = self._registry.url
            hint = "prune the folder or bucket that it serves" if url.startswith("http") else _MOVE
            raise InputError(f"{url} cannot be pruned: only a folder or an S3 bucket can", hint)
        self._files = files
        self._writer = writer
        self._count = count
        self._locked = locked

    def run(self, grace: float, dry_run: bool) -> Pruned:
        """Prune the registry. A blob stays until it has been out of use for `grace` seconds."""
        cutoff = self._registry.ask(self._files.now) - grace
        envelopes = self._read_all()
        removed, errors = self._plan(envelopes)
        indexes = [_without(e.index, removed.get(name, ())) for name, e in envelopes.items()]
        if removed and not dry_run:
            self._unlist(removed)
            cutoff = self._registry.ask(self._files.now) - grace
            after = {name: envelope.index for name, envelope in self._read_all().items()}
            removed = {name: _absent(items, after[name]) for name, items in removed.items()}
            indexes = list(after.values())
        listed = sweep.paths_of(item for index in indexes for item in index.bundles)
        held = sweep.paths_of(item for items in removed.values() for item in items if grace)
        space = sweep.sweep(self._registry, self._files, listed, held, cutoff, dry_run)
        return Pruned(removed, space, errors)

    def _read_all(self) -> dict[str, Envelope]:
        """Return every index. Raise unless each is trusted and understood: it may need any blob."""
        catalogued = self._registry.names()
        paths = (file.path for file in self._registry.ask(partial(self._files.walk, "index")))
        slugs = (
            match[1] for path in paths if (match := re.fullmatch(r"index/([^/]+)\.json", path))
        )
        stored = set(filter(names.is_name, map(names.unslug, slugs)))

        def read(name: str) -> Envelope | None:
            envelope = self._writer.current(name)
            if envelope is None and name in stored:
                message = f"{index_path(name)} at {self._registry.url} cannot be read"
                raise RegistryError(message, "restore it or delete it, and prune again")
            if envelope and not envelope.is_understood:
                what = f"the index of {name} at {self._registry.url}"
                raise RegistryError(
                    f"{what} holds what this release cannot read", "upgrade kernelpkg"
                )
            return envelope

        envelopes = in_parallel(read, sorted(stored.union(catalogued)), 8)
        if not any(envelopes):
            raise RegistryError(f"{self._registry.url} has no modules", "check the registry's URL")
        return {envelope.index.name: envelope for envelope in envelopes if envelope}

    def _plan(self, envelopes: Mapping[str, Envelope]) -> tuple[Bundles, list[RegistryError]]:
        """Return the bundles to remove, APPs first, and the errors for want of a key."""
        if self._count is None:
            return {}, []
        indexes = [envelope.index for envelope in envelopes.values()]
        self._warn_of_surprises(indexes)
        old = {index.name: retention.outdated(index, self._count) for index in indexes}
        old = _spare(old, retention.Needs(self._locked, ()))
        lacking = {name: envelopes[name].signatures.keys() - self._writer.signers for name in old}
        old = {name: listings for name, listings in old.items() if not lacking[name]}
        kept = (_without(index, old.get(index.name, ())) for index in indexes)
        old = _spare(old, self._needs(kept))
        errors = [
            RegistryError(
                f"{name} is not pruned, since its index is signed by {summarise(sorted(keys))}",
                "pass --key for each key that signed it, or its clients might refuse it",
            )
            for name, keys in lacking.items()
            if keys
        ]
        order = sorted(old, key=lambda name: not self._registry.is_app(envelopes[name].index))
        return {name: old[name] for name in order}, errors

    def _warn_of_surprises(self, indexes: Sequence[Index]) -> None:
        for index in indexes:
            if labels := retention.unordered_labels(index):
                log.warn(f"{index.name} is kept whole, since {labels[0]} is not a version number")
        digests = {listing.digest for index in indexes for listing in index.bundles}
        if absent := {f"{p.name}=={p.version}" for p in self._locked if p.digest not in digests}:
            log.warn(f"{self._registry.url} lacks locked bundles: {summarise(sorted(absent))}")

    def _needs(self, indexes: Iterable[Index]) -> retention.Needs:
        """Return what the lock files need, and the APPs among `indexes`."""
        versions = ((index.name, item) for index in indexes for item in app.newest_first(index))
        records = in_parallel(lambda version: self._registry.record(*version), versions, 8)
        members = [pin for record in records if record.is_app for pin in app.members(record)]
        return retention.Needs(self._locked, members)

    def _unlist(self, planned: Bundles) -> None:
        """Remove bundles from their indexes. List again any that an APP has come to need.

        A pod lists its version and then checks its modules, so one of the two sees the other.
        """
        try:
            for name, listings in planned.items():
                sweep.hold(self._registry, listings)
                self._writer.update(name, partial(self._without_outdated, listings))
        finally:
            if self._writer.changed:
                indexes = {name: envelope.index for name, envelope in self._read_all().items()}
                needs = self._needs(indexes.values())
                for name, listings in planned.items():
                    if back := [
                        i for i in _absent(listings, indexes[name]) if needs.cover(name, i)
                    ]:
                        self._writer.update(name, partial(_with, back))
        self._writer.finish()

    def _without_outdated(self, planned: Sequence[Listing], index: Index) -> Index:
        """Remove the planned bundles, except those that a new label or yank has made current."""
        assert self._count
        now = {listing.digest: listing for listing in retention.outdated(index, self._count)}
        return _without(index, [item for item in planned if now.get(item.digest) == item])


def _spare(bundles: Bundles, needs: retention.Needs) -> Bundles:
    """Return `bundles` without those that are needed."""
    left = {name: [i for i in items if not needs.cover(name, i)] for name, items in bundles.items()}
    return {name: items for name, items in left.items() if items}


def _absent(listings: Iterable[Listing], index: Index) -> list[Listing]:
    digests = {listing.digest for listing in index.bundles}
    return [listing for listing in listings if listing.digest not in digests]


def _with(listings: Iterable[Listing], index: Index) -> Index:
    return index.with_listing(*listings)


def _without(index: Index, listings: Iterable[Listing]) -> Index:
    digests = {listing.digest for listing in listings}
    return index._replace(bundles=tuple(b for b in index.bundles if b.digest not in digests))
