"""Get the modules that `run` was given: from the cache, and else within one deadline."""

import functools
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.cache.scratch import discard
from kernelpkg.capture.room import Room
from kernelpkg.errors import HostError, InputError, MissError, RegistryError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec, read_pins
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
        ready = [s for s in found if s.entry or isinstance(s.error, InputError)]
        missing = [s._replace(error=None) for s in found if s not in ready]
        if not missing or self._settings.on_miss == "error":
            return found
        with suppress(HostError):
            self._room.require(self._cache.writable)
        cached = {status.wanted.name for status in ready if status.entry}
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
        limit, is_late = self._settings.start_timeout, False
        self._deadline = self._deadline or time.monotonic() + limit
        left = max(self._deadline - time.monotonic(), 0)

        def download() -> list[ModuleStatus]:
            found = self._noted(self._supplier().download(wants))
            if is_late:
                self.give_back()
            return found

        if not self._settings.registry:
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

    def _noted(self, statuses: list[ModuleStatus]) -> list[ModuleStatus]:
        self._new += (s.entry for s in statuses if s.entry and s.origin != "cache")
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
