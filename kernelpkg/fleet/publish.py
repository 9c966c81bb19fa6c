"""Publish a recording as the next version of an APP, with the bundles that were built for it."""

import random
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache import index_state
from kernelpkg.cache.entry import Entry, open_entry
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.merging import Part, additions, read_part
from kernelpkg.capture.record import Recording
from kernelpkg.errors import InputError, RegistryError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model import app
from kernelpkg.model.bundle import Bundle, File
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin
from kernelpkg.registry import blobs, open_registry, trust
from kernelpkg.registry.batch import open_writer
from kernelpkg.registry.download import Downloader, Offer, View
from kernelpkg.settings import Settings
from kernelpkg.sources.hashing import hash_source

_ROUNDS = 100  # in each, one of the pods that push at once gets through
_LONGEST_WAIT = 120  # seconds, after a lost round


class Published(NamedTuple):
    version: str
    bundle: Bundle
    is_new: bool  # if not, that version had all of it already


class _Overtaken(RegistryError):
    """Another pod has published a version since the one that this push builds on."""


class AppPublisher:
    """Making one raises if `url` cannot take the APP `name`, so make it before the work.

    With `is_whole`, a recording starts afresh. Otherwise it is a push, which adds to the newest
    version that fits this host.
    """

    def __init__(
        self,
        name: str,
        url: str,
        key_files: Sequence[str],
        adapters: Sequence[CacheAdapter],
        settings: Settings,
        is_whole: bool,
    ) -> None:
        self._name = name
        self._is_whole = is_whole
        self._adapters = adapters
        self._settings = settings
        self._cache = Cache(settings)
        self._host = find_hosts(settings)[0]
        self._registry = open_registry(url, settings)
        self._writer = open_writer(self._registry, key_files)
        self._writer.require_key()
        self._writer.prepare()
        if (index := self._index(name)).bundles and not self._registry.is_app(index):
            raise InputError(
                f"{name} is a module at {self._registry.url}, and not an APP", "choose another name"
            )

    def publish(self, recording: Recording, repeats: Collection[Bundle] = ()) -> Published:
        """Publish a recording, unless one of the versions whose entries it `repeats` is yanked."""
        self._check_yanks(self._index(self._name), repeats)
        parts = [read_part(path, recording.folder, self._adapters) for path in recording.manifests]
        modules, pins = [], []
        for bundle, label in recording.bundles.items():
            if isinstance(bundle, Pin):
                self._warn_if_elsewhere(bundle)
                pins.append(bundle)
            else:
                modules.append(self._adopt(open_entry(bundle), label))
        pins += (Pin(name, b.versions[0], b.target, b.key, b.digest) for name, b in modules)
        self._settle()
        for round_ in range(_ROUNDS):
            began = time.monotonic()
            try:
                with scratch(self._cache) as work:
                    published = self._add_version(parts, pins, repeats, work)
            except _Overtaken:  # a round costs the server CPU time, so let the others have theirs
                wait = (time.monotonic() - began) * min(2 ** (round_ + 1), 16)
                time.sleep(random.uniform(0, min(wait, _LONGEST_WAIT)))
            else:
                for name, listing in modules:
                    self._keep_listed(name, listing)
                try:
                    self._writer.finish()
                except RegistryError as error:
                    log.warn(f"the registry's web page is not updated: {error.message}")
                return published
        raise RegistryError(f"{self._name} at {self._registry.url} keeps changing", "try again")

    def _adopt(self, entry: Entry, label: str) -> tuple[str, Listing]:
        """Publish a cached bundle as it is, unless the registry has one of the same sources.

        Its label is its own, so that a patched pod never takes that of a release.
        """
        bundle = entry.bundle
        wanted = bundle.sources_id, bundle.target, bundle.requires
        twins = (
            i
            for i in self._index(bundle.name).bundles
            if wanted == (i.sources_id, i.target, i.requires)
        )
        if (listing := next(filter(self._registry.holds, twins), None)) is None:
            self._check_signers(bundle.name)
            own = f"{label.partition('+')[0]}+{bundle.sources_id[:12]}"
            with scratch(self._cache) as work:
                new, packed = blobs.pack(entry.path, bundle, own, work)
                self._writer.upload(packed)
            self._writer.update(bundle.name, lambda index: index.with_listing(new))
            listing = new
        return bundle.name, listing

    def _warn_if_elsewhere(self, pin: Pin) -> None:
        """Warn if a `name==version` came from another registry.

        It is not copied: a pod would find the copy first, and miss a yank of the original.
        """
        if not self._index(pin.name).labelled(pin.version):
            label = f"{pin.name}=={pin.version}"
            log.warn_once(
                f"{self._name} lists {label}, which {self._registry.url} lacks; give pods its "
                f"registry too, or copy it with `kernelpkg mirror {label}`"
            )

    def _keep_listed(self, name: str, listing: Listing) -> None:
        """List a module again if `prune` removed it before a version came to need it."""
        if all(other.digest != listing.digest for other in self._index(name).bundles):
            self._writer.update(name, lambda index: index.with_listing(listing))

    def _add_version(
        self, parts: Sequence[Part], pins: Sequence[Pin], repeats: Collection[Bundle], work: Path
    ) -> Published:
        index = self._index(self._name)
        self._check_yanks(index, repeats)
        newest = app.newest_for(self._host, index)
        requires = app.binding(self._host, (part.requires for part in parts))
        if newest and not self._is_whole:
            base = self._registry.record(self._name, newest)
            earlier = self._files_of(Offer(self._registry, View(index, True), newest, base), work)
            added, members = additions(parts, earlier), _joined(app.members(base), pins)
            if not added and len(members) == len(app.members(base)):
                return Published(str(app.number(newest.versions)), base, is_new=False)
            files, requires = earlier | added, requires | dict(base.requires)
        else:
            files, members = additions(parts, {}), _joined((), pins)
        self._check_newest(self._index(self._name), newest)
        self._check_signers(self._name)
        (staged := work / "staged").mkdir()
        bundle = app.seal_version(self._name, self._host, requires, _stage(files, staged), members)
        if newest and newest.digest == bundle.digest:
            return Published(str(app.number(newest.versions)), bundle, is_new=False)
        listing, packed = blobs.pack(staged, bundle, "0", work)
        self._check_newest(self._index(self._name), newest)  # or the upload would be litter
        self._writer.upload(packed)
        return Published(self._list(listing, newest), bundle, is_new=True)

    def _check_newest(self, index: Index, base: Listing | None) -> None:
        """Raise if this is a push, and `base` is no longer the newest version for this host."""
        if not self._is_whole and app.newest_for(self._host, index) != base:
            raise _Overtaken("")

    def _check_yanks(self, index: Index, repeats: Collection[Bundle]) -> None:
        for yank in index.yanks:
            if any(yank.hides(bundle, self._host.arch) for bundle in repeats):
                raise InputError(
                    f"it could bring back what this pod took or pushed before, and {yank}",
                    "restart the pod",
                )

    def _list(self, listing: Listing, base: Listing | None) -> str:
        """Give a version the next number, and return that."""
        numbers = []

        def add(index: Index) -> Index:
            self._check_newest(index, base)
            if yanks := index.yanks_by_sources().get(listing.sources_id):
                raise InputError(
                    f"{self._name} is recorded as it was before, and {yanks[0]}",
                    "remove the cause, or take the yank back with `kernelpkg yank --undo`",
                )
            numbers.append(str(app.number(index.versions) + 1))
            return index.with_listing(listing._replace(versions=(numbers[-1],)))

        self._writer.update(self._name, add)
        self._settle()
        return numbers[-1]

    def _files_of(self, offer: Offer, work: Path) -> dict[str, Path]:
        """Return a version's files. A download goes to `work`: there may be one in each round."""
        layers = self._settings._replace(cache=work / "cache", path=tuple(self._cache.layers))
        downloader = Downloader(Cache(layers), self._settings._replace(registry=()), None)
        entry, _ = downloader.fetch(offer, offer.bundle.parts, lambda _size: None)
        return {name: entry.path / name for name in offer.bundle.files}

    def _index(self, name: str) -> Index:
        """Return a module's index, or raise if it was rolled back: signing it would undo a yank."""
        seen = index_state.newest_serial(self._cache, name, self._registry.url)
        if (envelope := self._writer.current(name)) is None:
            return Index(name)
        if self._registry.store.remote:
            with self._registry.in_use():
                trust.check_fresh(envelope.index, seen)
        return envelope.index

    def _check_signers(self, name: str) -> None:
        """Raise if a push would drop a signature. Pods that trust only that key would go cold."""
        envelope = None if self._is_whole else self._writer.current(name)
        if envelope and (others := sorted(envelope.signatures.keys() - self._writer.signers)):
            raise RegistryError(
                f"the index of {name} is signed by {others[0]}, and a push would drop that",
                "pass that --key too, or push to a registry of its own",
            )

    def _settle(self) -> None:
        for error in self._writer.settle().values():
            raise error


def _joined(earlier: Sequence[Pin], pins: Sequence[Pin]) -> list[Pin]:
    """Return one pin for each label and target. Two builds of it may differ in bytes."""
    return list({(pin.name, pin.version, pin.target): pin for pin in (*pins, *earlier)}.values())


def _stage(files: Mapping[str, Path], staged: Path) -> dict[str, File]:
    for name, source in files.items():
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, staged / name)
    return {n: File(hash_source(f"{staged}/{n}") or "", (staged / n).stat().st_size) for n in files}
