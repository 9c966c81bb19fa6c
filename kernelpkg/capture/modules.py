"""Get the modules that `run` was given: from the cache, and else within one deadline."""

import functools
import signal
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from kernelpkg.cache.entry import Entry
from kernelpkg.cache.labels import versions_by_digest
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import known_yanks, look_up, yank_of
from kernelpkg.cache.scratch import discard
from kernelpkg.capture import ahead
from kernelpkg.capture.room import Room
from kernelpkg.errors import HostError, InputError, KernelpkgError, MissError, RegistryError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec, read_pins
from kernelpkg.supply.apps import one_version_each
from kernelpkg.supply.status import ModuleStatus, on_each_host
from kernelpkg.threads import within

if TYPE_CHECKING:
    from kernelpkg.supply.supplier import Supplier

R = TypeVar("R")

_BRIEFLY = 2.0  # seconds to wait for a registry when the start would be warm without it


class Modules:
    """Gets modules for one start. `new_supplier` is called only if the cache lacks one."""

    def __init__(
        self, settings: Settings, new_supplier: Callable[[], "Supplier"], room: Room
    ) -> None:
        self._settings = settings
        self._supplier = functools.cache(new_supplier)
        self._room = room
        self._cache = Cache(settings)
        self._pins = read_pins(settings.lock)
        self._deadline: float | None = None
        self._new: list[Entry] = []
        self._building: list[ModuleStatus] = []
        self._built: set[str] = set()

    def hosts(self) -> list[Host]:
        return _aside(lambda: find_hosts(self._settings))

    def wants(self, specs: Sequence[Spec]) -> list[ModuleStatus]:
        """Return an empty status for each module on each host."""
        return _aside(lambda: on_each_host(specs, self._settings)) if specs else []

    def obtain(
        self, wants: Sequence[ModuleStatus], check: Callable[[Entry], str | None] = Entry.damage
    ) -> list[ModuleStatus]:
        """Return each module's entry or error. `check` returns the damage of a cached entry.

        Wait for a compiler only under ON_MISS=wait.
        """
        found = [self._look_up(want, check) for want in wants]
        if self._settings.on_miss != "error":
            found = self._completed(found)
        return one_version_each(found, self._cache)

    def nearest_version(self, status: ModuleStatus) -> Entry | None:
        """Return another host's version of an APP that the registries have none of for this one."""
        is_wanted = status.wanted.is_newest and isinstance(status.error, MissError)
        if is_wanted and self._settings.registry and self._settings.on_miss != "error":
            with suppress(TimeoutError, KernelpkgError):
                borrow = functools.partial(self._supplier().borrow, status.wanted.name, status.host)
                return _aside(borrow, self._time_left())
        return None

    def build_ahead(self, statuses: Sequence[ModuleStatus]) -> None:
        """Start to build all the recorded JIT modules that have no bundle.

        An engine would compile them one after another, as it meets them.
        """
        if self._settings.on_miss == "background" and self._pins is None:
            for status in statuses:
                with suppress(KernelpkgError):
                    self._start_build(status)

    def is_building(self, name: str) -> bool:
        return any(status.wanted.name == name for status in self._building)

    def built_ahead(self, names: Collection[str]) -> set[str]:
        """Return those of `names` that `build_ahead` has compiled, and not downloaded after all."""
        for status in self._building:
            if (name := status.wanted.name) in names and name not in self._built:
                entry = self._look_up(status, lambda _entry: None).entry
                if entry and entry.bundle.digest not in versions_by_digest(self._cache, name):
                    self._built.add(name)
        return self._built.intersection(names)

    def _start_build(self, status: ModuleStatus) -> None:
        wanted, error = status.wanted, status.error
        if not (wanted.sources and isinstance(error, MissError | RegistryError)):
            return
        if yank_of(wanted.sources, status.host, known_yanks(self._cache, wanted)):
            return
        if sources := ahead.to_build(wanted.sources, status.host, self._settings):
            from kernelpkg.runtime.job import start_or_join  # a warm start needs no job

            wanted = wanted._replace(sources=sources)
            start_or_join(self._cache, self._settings, wanted, status.host)
            self._building.append(status._replace(wanted=wanted))

    def _completed(self, found: Sequence[ModuleStatus]) -> list[ModuleStatus]:
        """Get what the cache lacks, and ask briefly if a cached APP has a newer version."""
        asks = bool(self._settings.registry) and not self._settings.offline
        settled = (s for s in found if not (asks and s.wanted.is_newest))
        ready = [s for s in settled if s.entry or isinstance(s.error, InputError)]
        if not (missing := [ModuleStatus(s.wanted, s.host) for s in found if s not in ready]):
            return ready
        with suppress(HostError):
            self._room.require(self._cache.writable)
        cached = {status.wanted.name for status in found if status.entry}
        is_needed = any(s.wanted.name not in cached and not _has_local_files(s) for s in missing)
        found = self._download(missing, is_needed)
        now = [s for s in found if self._settings.on_miss == "wait" or _has_local_files(s)]
        built = self._noted(self._supplier().build(now)) if now else []
        return ready + built + [status for status in found if status not in now]

    def give_back(self) -> None:
        """Remove the recorded caches that were just fetched, if they took the command's room."""
        if recordings := [entry for entry in self._new if entry.bundle.kind == "files"]:
            try:
                self._room.require(self._cache.writable)
            except HostError:
                for entry in recordings:
                    discard(self._cache.writable, entry.path)

    def _look_up(self, want: ModuleStatus, check: Callable[[Entry], str | None]) -> ModuleStatus:
        try:
            found = look_up(self._cache, want.wanted, want.host, self._pins, check=check)
        except MissError as error:  # the lock file does not cover it
            return want._replace(error=error)
        if found.entry:
            return want.having(found.entry, "cache")
        if reason := _mismatch(want):
            return want._replace(
                error=InputError(reason, "record it again on a host like this one")
            )
        hint = f"run `{want.wanted.command('prewarm')}`"
        return want._replace(error=MissError(found.reason, hint))

    def _download(self, wants: Sequence[ModuleStatus], is_needed: bool) -> list[ModuleStatus]:
        """Download until the deadline. What is late goes on arriving, for the next start."""
        limit, left, is_late = self._settings.start_timeout, self._time_left(), False

        def download() -> list[ModuleStatus]:
            found = self._noted(self._supplier().download(wants))
            if is_late:
                self.give_back()
            return found

        if not (self._settings.registry or any(s.wanted.own_registry for s in wants)):
            return download()
        try:
            return _aside(download, left if is_needed else min(left, _BRIEFLY))
        except TimeoutError:
            is_late = True
        waited = f"{limit:g} s (KERNELPKG_START_TIMEOUT)" if is_needed else f"{_BRIEFLY:g} s"
        hint = "download it before the start, or raise KERNELPKG_START_TIMEOUT"
        late = RegistryError(f"no registry supplied it within {waited}", hint)
        found = [self._look_up(want, Entry.damage) for want in wants]
        return [status if status.entry else status._replace(error=late) for status in found]

    def _time_left(self) -> float:
        """Return the seconds until the deadline, which the first call sets."""
        self._deadline = self._deadline or time.monotonic() + self._settings.start_timeout
        return max(self._deadline - time.monotonic(), 0)

    def _noted(self, statuses: list[ModuleStatus]) -> list[ModuleStatus]:
        self._new += (s.entry for s in statuses if s.entry and s.origin in ("registry", "build"))
        return statuses


def _aside(call: Callable[[], R], seconds: float = 1e9) -> R:
    """As `within`. No thread that the call leaves running can take a signal of the command's."""

    def without_signals() -> R:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        return call()

    return within(seconds, without_signals)


def _has_local_files(status: ModuleStatus) -> bool:
    """Return True if this is a `files` module with local sources, whose build is only a copy."""
    sources = status.wanted.sources
    return sources is not None and sources.manifest.kind == "files"


def _mismatch(status: ModuleStatus) -> str | None:
    """Return why a local recording is for another host, so that it is neither sought nor copied."""
    if (sources := status.wanted.sources) and _has_local_files(status):
        return why_not("files", Target(), sources.manifest.requires, status.host)
    return None
