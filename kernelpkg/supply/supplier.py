"""Download or build the modules that the cache lacks."""

import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.install import damage_of
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import RELOCK, Lookup, look_up, yank_of
from kernelpkg.cache.scratch import discard
from kernelpkg.errors import BuildError, KernelpkgError, MissError, RegistryError
from kernelpkg.model import app
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.host import UNKNOWN, Host
from kernelpkg.model.resolve import rank
from kernelpkg.model.sizes import format_size
from kernelpkg.model.yank import Yank
from kernelpkg.registry.download import Answer, Downloader, Offer
from kernelpkg.registry.reader import Track
from kernelpkg.registry.trust import TrustError
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted, read_pins
from kernelpkg.sources.local import Sources
from kernelpkg.supply.status import ModuleStatus
from kernelpkg.threads import in_parallel

MODULES_AT_ONCE = 8

Wants = Sequence[tuple[Sources, Host]]
Built = list[Entry | KernelpkgError]
# Builds each module for its host. The flag says whether to retry a remembered compile error.
Builder = Callable[[Wants, bool], Built]


class Supplier:
    """Downloads or builds missing modules, and returns their status. A dry run writes nothing."""

    def __init__(
        self,
        settings: Settings,
        builder: Builder,
        transfers: Callable[[], AbstractContextManager[Track]],
        dry_run: bool = False,
    ) -> None:
        self._lock = settings.lock
        self._builder = builder
        self._transfers = transfers
        self._dry_run = dry_run
        self._cache = Cache(settings)
        self._pins = read_pins(settings.lock)
        self._downloader = Downloader(self._cache, settings, self._pins, remember=not dry_run)

    def renewed(self) -> "Supplier":
        """Return a Supplier with the same connections, which reads each index and the lock anew."""
        other = copy.copy(self)
        other._pins = read_pins(self._lock)
        other._downloader = self._downloader.renewed(other._pins)
        return other

    def download(self, statuses: Sequence[ModuleStatus]) -> list[ModuleStatus]:
        def attempt(status: ModuleStatus) -> ModuleStatus:
            try:
                return self._download(status, [other.host.arch for other in statuses], track)
            except KernelpkgError as error:
                return status._replace(error=error)

        with self._transfers() as track:
            return in_parallel(attempt, statuses, MODULES_AT_ONCE)

    def build(
        self, statuses: Sequence[ModuleStatus], retry_failed: bool = True
    ) -> list[ModuleStatus]:
        """Compile the modules that are still missing, unless a lock file or a yank forbids it."""
        results = list(statuses)
        wants = {
            position: (status.wanted.sources, status.host)
            for position, status in enumerate(statuses)
            if status.wanted.sources and status.bundle is None and self._may_build(status)
        }
        for position in wants:
            status = results[position]
            if isinstance(status.error, TrustError):
                continue  # this stays an error, even if the build succeeds
            if isinstance(status.error, RegistryError) and self._dry_run:
                log.warn_once(status.error.message)
            elif isinstance(status.error, RegistryError):  # its cause is given with the result
                log.info(f"building {status.wanted.name}, because it could not be downloaded")
            results[position] = status._replace(origin="build", error=None)
        if wants and not self._dry_run:
            built = self._builder(list(wants.values()), retry_failed)
            for position, result in zip(wants, built, strict=True):
                failure = result if isinstance(result, KernelpkgError) else None
                miss = statuses[position].error
                had_registry = self._downloader.registries or statuses[position].wanted.own_registry
                if failure and miss and had_registry:
                    failure = _with_download_failure(failure, miss)
                elif isinstance(miss, RegistryError) and not isinstance(miss, TrustError):
                    log.warn_once(miss.message)
                results[position] = self._verified(results[position], failure)
        return results

    def awaits_index(self, wanted: Wanted) -> bool:
        """Return True while a registry has yet to answer for this module."""
        return self._downloader.awaits(wanted)

    def borrow(self, name: str, host: Host) -> Entry | None:
        """Download the nearest version of an APP that has none for `host`, for its manifests."""
        offer = self._downloader.nearest_version(name, host)
        if not (offer and offer.bundle.is_app):
            return None
        return self._downloader.fetch(offer, offer.bundle.parts, lambda _size: None)[0]

    def _download(self, status: ModuleStatus, gpus: list[Arch], track: Track) -> ModuleStatus:
        found = self._look_up(status)
        if found.entry and self._pins is not None:
            return status.having(found.entry, "cache")  # a locked deployment needs no network
        self._discard_damaged(found)
        misses: list[Answer] = []
        for answer in self._downloader.ask(status.wanted, status.host):
            try:
                if answer.offer:
                    return _warned(self._take(status, answer.offer, found, gpus, track), misses)
                misses.append(answer)
            except RegistryError as error:
                misses.append(answer._replace(error=error))
        return self._without_offer(status, found, misses)

    def _without_offer(
        self, status: ModuleStatus, found: Lookup, misses: list[Answer]
    ) -> ModuleStatus:
        """Return the status of a module that no registry supplied: cached, or else missing."""
        if found.entry:
            found = self._look_up(status)  # an index may have brought a yank
        refusal = next((m.error for m in misses if isinstance(m.error, TrustError)), None)
        if found.entry is None:
            return status._replace(error=refusal or self._miss(status, found, misses))
        return _warned(status.having(found.entry, "cache")._replace(error=refusal), misses)

    def _take(
        self, status: ModuleStatus, offer: Offer, found: Lookup, gpus: list[Arch], track: Track
    ) -> ModuleStatus:
        """Download an offered bundle, unless the cache has one that is as good."""
        bundle = offer.bundle
        if found.entry and self._is_as_good(found.entry.bundle, bundle, status):
            self._downloader.note_labels(offer, status.host)
            return status.having(found.entry, "cache")
        parts = bundle.parts_for(gpus)
        size = offer.size(parts)
        label = f"{bundle.name} {bundle.target} from {offer.registry.url}"
        if self._dry_run:
            log.info(f"would download {label} ({format_size(size)})")
            if status.wanted.is_newest:
                number = str(app.number(offer.listing.versions))
                status = status._replace(wanted=status.wanted._replace(version=number))
            return status._replace(origin="registry", bundle=bundle, downloaded=size)
        entry, fetched = self._downloader.fetch(offer, parts, track(label, size))
        self._downloader.note_labels(offer, status.host)
        status = status.having(entry, "registry" if fetched else "cache")
        return status._replace(downloaded=size if fetched else 0)

    def _is_as_good(self, cached: Bundle, offered: Bundle, status: ModuleStatus) -> bool:
        """Return True if `cached` will do. `name==version` accepts only the offered bundle."""
        if status.wanted.sources is None:
            return cached.digest == offered.digest
        yanks = self._downloader.yanks(status.wanted)
        is_yanked = any(yank.hides(cached, status.host.arch) for yank in yanks)
        return rank(cached.target) <= rank(offered.target) and not is_yanked

    def _miss(self, status: ModuleStatus, found: Lookup, answers: list[Answer]) -> KernelpkgError:
        reasons = [f"cache: {found.reason}"] if found.trace else []
        reasons += (answer.reason for answer in answers)
        if self._pins is None and (yank := self._yank_of(status)):
            return MissError(str(yank), "use other sources, or a lock file, which overrides a yank")
        if errors := [answer.error for answer in answers if answer.error]:
            return RegistryError("; ".join(reasons), errors[0].hint)
        if not answers:
            reasons = [found.reason, "no registry is set"]
        if self._pins is not None and answers:
            hint = f"nothing is built under a lock file: {RELOCK}"
        elif status.wanted.sources and self._pins is None and status.host.fact("glibc") is UNKNOWN:
            target = f"--arch={status.host.arch}", f"--cpu={status.host.fact('cpu')}"
            hint = f"`{status.wanted._replace(flags=target).command('build')}` builds it here"
        elif status.wanted.sources and self._pins is None:
            hint = f"`{status.wanted.command('prewarm')}` builds it here"
        else:
            hint = self._downloader.suggest(status.wanted) or "pass a --registry that has it"
        return MissError("; ".join(reasons), hint)

    def _may_build(self, status: ModuleStatus) -> bool:
        if self._pins is not None or not isinstance(status.error, MissError | RegistryError):
            return False
        return self._yank_of(status) is None

    def _yank_of(self, status: ModuleStatus) -> Yank | None:
        sources = status.wanted.sources
        return sources and yank_of(sources, status.host, self._downloader.yanks(status.wanted))

    def _verified(self, status: ModuleStatus, failure: KernelpkgError | None) -> ModuleStatus:
        if failure is None:
            found = self._look_up(status)
            if found.entry:
                return status.having(found.entry, "build")
            hint = f"`{status.wanted.command('explain')}` shows why"
            failure = MissError(f"it was built, but cannot be used here: {found.reason}", hint)
        return status._replace(origin=None, error=failure)

    def _look_up(self, status: ModuleStatus) -> Lookup:
        yanks = functools.partial(self._downloader.yanks, status.wanted)
        return look_up(self._cache, status.wanted, status.host, self._pins, yanks)

    def _discard_damaged(self, found: Lookup) -> None:
        for path, fault in () if self._dry_run else found.damaged:
            log.warn_once(f"{path} is {fault}")
            if path.is_relative_to(self._cache.writable / "bundles") and damage_of(path):
                discard(self._cache.writable, path)


def _warned(status: ModuleStatus, misses: list[Answer]) -> ModuleStatus:
    """Warn of each registry that failed, though the module was found, and return `status`."""
    for miss in misses:
        if miss.error and miss.error is not status.error:
            log.warn_once(miss.error.message)
    return status


def _with_download_failure(build: KernelpkgError, download: KernelpkgError) -> KernelpkgError:
    """Return one error with both reasons. Often it was the download that was meant to work."""
    hint = (f"{download.hint}; or " if isinstance(download, RegistryError) else "") + build.hint
    return BuildError(f"{build.message}\nnor was it downloaded: {download.message}", hint)
