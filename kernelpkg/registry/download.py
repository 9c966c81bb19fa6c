"""Find a module in the registries, and download it into the cache."""

import copy
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache import index_state
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.install import damage_of, entry_folder, install
from kernelpkg.cache.labels import Labelled, read_label, write_label
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.locks import exclusive
from kernelpkg.cache.lookup import pinned, rejection_reason
from kernelpkg.cache.scratch import scratch
from kernelpkg.errors import KernelpkgError, RegistryError
from kernelpkg.model import app
from kernelpkg.model.bundle import Bundle, Parts
from kernelpkg.model.host import Host
from kernelpkg.model.identity import summarise
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.model.lockfile import Pin, Pins
from kernelpkg.model.resolve import Candidate, Verdict, resolve
from kernelpkg.model.user_toml import suggest
from kernelpkg.model.yank import Yank
from kernelpkg.registry import blobs, open_own_registry, open_registry, trust
from kernelpkg.registry.reader import Progress, Registry
from kernelpkg.registry.store import redact
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted
from kernelpkg.threads import in_parallel

_CONNECTIONS = 4


@dataclass(frozen=True)
class View:
    """One registry's index of one module, and whether it is trusted without a lock file."""

    index: Index
    vouched: bool


class Offer(NamedTuple):
    registry: Registry
    view: View
    listing: Listing
    bundle: Bundle

    def size(self, parts: Parts) -> int:
        return sum(blob.size for blob in self.listing.blobs if blob.arch in parts)


class Answer(NamedTuple):
    """One registry's answer: an offer, a reason for rejecting each of its bundles, or an error."""

    url: str
    offer: Offer | None = None
    trace: tuple[Verdict, ...] = ()
    error: RegistryError | None = None
    skipped: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        """Return why there is no offer."""
        if self.error:
            return self.error.message
        reasons = [*map(str, self.trace), *(f"a bundle is skipped: {r}" for r in self.skipped)]
        return f"registry {self.url}: {summarise(reasons) or 'not published there'}"


class Downloader:
    """Finds and downloads bundles. With `remember=False` it records no index or label.

    What it learns from a module's own registry, it keeps under that registry's `filed_as`.
    """

    def __init__(self, cache: Cache, settings: Settings, pins: Pins, remember: bool = True) -> None:
        self.registries = [open_registry(url, settings) for url in settings.registry]
        self._settings = settings
        self._own: dict[str, Registry] = {}
        self._cache = cache
        self._pins = pins
        self._remember = remember
        self._views: dict[tuple[str, str], View | None] = {}
        self._guards: dict[tuple[str, str], threading.Lock] = {}
        self._fetched: dict[tuple[str, str, Parts], Entry] = {}
        self._labelling = threading.Lock()
        self._connections = threading.Semaphore(_CONNECTIONS)

    def renewed(self, pins: Pins) -> "Downloader":
        """Return a Downloader with the same connections, and no memory of indexes or outages."""
        other = copy.copy(self)
        other.registries = [Registry(old.store, old.settings) for old in self.registries]
        other._pins, other._views, other._guards, other._fetched = pins, {}, {}, {}
        other._own = {n: Registry(r.store, r.settings, n) for n, r in list(self._own.items())}
        return other

    def ask(self, wanted: Wanted, host: Host) -> Iterator[Answer]:
        """Yield each registry's answer, in order, and last that of the module's own.

        A registry is asked only when its turn comes.
        """
        for registry in self.registries:
            yield self._answer(registry, wanted, host)
        try:
            own = self.own_registry(wanted)
        except RegistryError as error:
            yield Answer(error.registry, error=error)
        else:
            yield from [self._answer(own, wanted, host)] if own else ()

    def own_registry(self, wanted: Wanted) -> Registry | None:
        """Return the registry that a module's manifest names, if it names one."""
        if not (wanted.sources and (manifest := wanted.sources.manifest).registry):
            return None
        if (name := wanted.filed_as[-1]) not in self._own:
            try:
                self._own.setdefault(name, open_own_registry(manifest, self._settings))
            except KernelpkgError as error:  # as with no boto3; the module can still be built
                url = redact(manifest.registry)
                failure = RegistryError(f"registry {url}: {error.message}", error.hint)
                failure.registry = url
                raise failure from None
        return self._own[name]

    def view(self, registry: Registry, name: str) -> View | None:
        key = registry.url, registry.filed_as or name
        with self._guards.setdefault(key, threading.Lock()):
            if key not in self._views:
                self._views[key] = self._read_view(registry, name)
        return self._views[key]

    def awaits(self, wanted: Wanted) -> bool:
        """Return True while another thread reads this module's index."""
        names = wanted.filed_as
        return any(guard.locked() for (_, n), guard in list(self._guards.items()) if n in names)

    def nearest_version(self, name: str, host: Host) -> Offer | None:
        """Return the version of an APP that was recorded on the host most like `host`."""
        for registry in self.registries:
            view = self.view(registry, name)
            if view and (listing := app.nearest_to(host, view.index)):
                return Offer(registry, view, listing, registry.record(name, listing))
        return None

    def app_version(self, pin: Pin) -> Offer | None:
        """Return a pinned bundle if it is a version of an APP, whose index has been read."""
        for registry in self.registries:
            view = self._views.get((registry.url, pin.name))
            for listing in app.newest_first(view.index) if view else ():
                if view and listing.digest == pin.digest:
                    offer = Offer(registry, view, listing, registry.record(pin.name, listing))
                    return offer if offer.bundle.is_app else None
        return None

    def suggest(self, wanted: Wanted) -> str:
        """Return a hint that names a published `name==version` like the one wanted, or ""."""
        for registry in self.registries if wanted.sources is None else ():
            view = self.view(registry, wanted.name)
            if view is None and (hint := registry.suggest(wanted.name)):
                return hint
            if view and wanted.is_newest and app.newest_first(view.index):
                return "record it on a host like this one, or start one with `run --push`"
            if view and wanted.version not in view.index.versions:
                labels = (f"{wanted.name}=={version}" for version in view.index.versions)
                return suggest(f"{wanted.name}=={wanted.version}", labels)
        return ""

    def yanks(self, wanted: Wanted) -> list[Yank]:
        """Return a module's yanks: from the indexes just read, and else as last seen."""
        found: list[Yank] = []
        for name in wanted.filed_as:
            fresh = {url: v for (url, n), v in list(self._views.items()) if v and n == name}
            found += (yank for view in fresh.values() for yank in view.index.yanks)
            found += index_state.yanks(self._cache, name, except_at=fresh)
        return found

    def fetch(self, offer: Offer, parts: Parts, progress: Progress) -> tuple[Entry, bool]:
        """Return the offered bundle's cache entry, and whether this call downloaded it."""
        bundle, name = offer.bundle, offer.registry.filed_as
        if entry := self._cached(bundle, parts, name):
            return entry, False
        with exclusive(self._cache, ["download", bundle.digest], f"downloading {bundle.name}"):
            if entry := self._cached(bundle, parts, name):
                return entry, False
            entry = self._download(offer, parts, progress)
            self._fetched[name, bundle.digest, parts] = entry
            return entry, True

    def note_labels(self, offer: Offer, host: Host) -> None:
        """Record the bundles of the offer's versions. Keep other registries' for other GPUs."""
        if not (offer.view.vouched and self._remember):
            return
        index = offer.view.index
        name = offer.registry.filed_as or index.name
        with self._labelling:
            for version in offer.listing.versions:
                label = {b.digest: Labelled(b.key, b.target.arch) for b in index.labelled(version)}
                archs = {item.arch for item in label.values()}
                for digest, item in read_label(self._cache, name, version).items():
                    if item.arch and item.arch not in archs and not item.arch.runs_on(host.arch):
                        label[digest] = item
                write_label(self._cache, name, version, label)

    def _read_view(self, registry: Registry, name: str) -> View | None:
        filed_as = registry.filed_as or name
        # Read first: another process may note a newer index while this one is fetched.
        before = index_state.newest_serial(self._cache, filed_as, registry.url)
        if (envelope := registry.envelope(name)) is None:
            return None
        vouched = registry.is_vouched(envelope, locked=self._pins is not None)
        if vouched and registry.store.remote:
            with registry.in_use():
                trust.check_fresh(envelope.index, before)
        if vouched and self._remember:
            serial, yanks = envelope.index.serial, envelope.index.yanks
            index_state.note_index(self._cache, filed_as, registry.url, serial, yanks, before)
        return View(envelope.index, vouched)

    def _answer(self, registry: Registry, wanted: Wanted, host: Host) -> Answer:
        try:
            return self._ask(registry, wanted, host)
        except RegistryError as error:
            return Answer(registry.url, error=error)

    def _ask(self, registry: Registry, wanted: Wanted, host: Host) -> Answer:
        if (view := self.view(registry, wanted.name)) is None:
            return Answer(registry.url)
        locked = pinned(wanted, self._pins)
        listings = {listing.digest: listing for listing in _relevant(view.index, wanted, locked)}
        yanks = self.yanks(wanted)

        def objection(candidate: Candidate) -> str | None:
            bundle = registry.record(wanted.name, listings[candidate.digest])
            return rejection_reason(bundle, wanted, host, yanks, locked is not None)

        def candidate(item: Listing) -> Candidate:
            version = str(app.number(item.versions)) if wanted.is_newest else ""
            return Candidate(
                item.digest, item.kind, item.target, item.requires, registry.url, version
            )

        chosen, trace = resolve(host, map(candidate, listings.values()), objection, locked)
        for verdict in trace:
            log.debug("%s for %s at %s: %s", wanted.name, host.arch, registry.url, verdict)
        if chosen is None:
            return Answer(registry.url, trace=trace, skipped=view.index.skipped)
        listing = listings[chosen.digest]
        offer = Offer(registry, view, listing, registry.record(wanted.name, listing))
        return Answer(registry.url, offer, trace)

    def _cached(self, bundle: Bundle, parts: Parts, filed_as: str) -> Entry | None:
        if entry := self._fetched.get((filed_as, bundle.digest, parts)):
            return entry  # for another host, and verified as it was unpacked
        for layer in self._cache.layers:
            path = entry_folder(layer, bundle, parts, filed_as)
            if damage_of(path) is None:
                return Entry(path, bundle, parts)
        return None

    def _download(self, offer: Offer, parts: Parts, progress: Progress) -> Entry:
        registry = offer.registry
        with scratch(self._cache) as work:
            (staged := work / "bundle").mkdir()
            downloads = self._cache.folder("downloads")

            def receive(item: tuple[Blob, blobs.Run]) -> None:
                blob, run = item
                partial = downloads / f"{offer.bundle.digest[:16]}-{blob.sha256}"
                try:
                    with self._connections, registry.download(blob, partial, progress) as archive:
                        with suppress(OSError):  # SMB may refuse to remove an open file
                            partial.unlink()
                        with registry.in_use():
                            blobs.unpack(archive, run, staged)
                except OSError:  # a full disk must not stay full; a network failure can resume
                    with suppress(OSError):
                        partial.unlink()
                    raise

            with registry.in_use():
                runs = blobs.runs_of(offer.listing, offer.bundle, parts)
            in_parallel(receive, runs, _CONNECTIONS)
            return install(self._cache, staged, offer.bundle, parts, registry.filed_as)


def _relevant(index: Index, wanted: Wanted, locked: Collection[str] | None) -> list[Listing]:
    """Return the bundles that may match, likeliest first, or else some that explain the miss."""
    if wanted.is_newest:
        return app.newest_first(index)
    labelled = index.labelled(wanted.version)[::-1]
    if wanted.sources is None:
        return labelled if locked is None else [b for b in index.bundles if b.digest in locked]
    keyed = [b for b in (*labelled, *reversed(index.bundles)) if b.key == wanted.sources.key]
    return keyed or labelled or index.labelled(next(reversed(index.versions), ""))
