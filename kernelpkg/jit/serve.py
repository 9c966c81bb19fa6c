"""Get the bundles for one of a tool's specs: one for each kind of GPU that it is compiled for."""

import os
import time
from typing import Any

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.labels import versions_by_digest
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.errors import KernelpkgError, MissError
from kernelpkg.host import probe
from kernelpkg.jit.adapter import JitAdapter, NotCovered
from kernelpkg.model.arch import Arch
from kernelpkg.runtime import journal
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.journal import Event
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Spec, Wanted, read_pins
from kernelpkg.sources.local import Sources

# A library is loaded by its path, so all who ask for a module must be given the same entry.
_given: dict[tuple[str, str, Arch], Entry] = {}


def obtain(adapter: JitAdapter, spec: Any) -> list[Entry]:
    """Wait for a spec's bundles and return them. Return none if the tool is to build it."""
    try:
        return Request(adapter, spec).obtain()
    except NotCovered as error:
        leave_to_tool(adapter, adapter.name_of(spec), error)
        return []


def leave_to_tool(adapter: JitAdapter, name: str, why: NotCovered) -> None:
    """Warn that the tool compiles a module by itself, or raise if the settings forbid that."""
    settings = load_settings()
    journal.note(settings, Event(name, "not covered", why.message))
    message = f"{name} is not covered: {why.message}"
    if setting := _strict_setting(settings):
        raise MissError(message, why.hint or f"unset {setting} to let {adapter.tool} compile it")
    log.warn_once(f"{message}; {adapter.tool} compiles it by itself")


def narrowed(sources: Sources, gpu: Arch) -> Sources | None:
    """Return `sources` with only its best arch for `gpu`, or None. The recipe key is unchanged."""
    best = gpu.best_of(sources.manifest.archs)
    return sources._replace(manifest=sources.manifest._replace(archs=(best,))) if best else None


class Request:
    """One spec on this host. Making one raises NotCovered if the tool must build the spec."""

    def __init__(self, adapter: JitAdapter, spec: Any) -> None:
        settings = load_settings()
        self.sources = adapter.describe(spec, settings)
        self.name, archs = self.sources.manifest.name, self.sources.manifest.archs
        if not settings.arch and not probe.visible_gpus():
            settings = settings._replace(arch=archs)  # the tool's arch list declares the host
        self._adapter, self._spec, self._settings = adapter, spec, settings
        self._by_device = _by_device(self.sources, settings)
        self._miss = ""
        if not self._by_device:
            raise NotCovered(
                f"it is compiled for {', '.join(map(str, archs)) or 'PTX alone'}, "
                "which does not run on this host",
                f"check {adapter.arch_variable} and KERNELPKG_ARCH",
            )
        if len(self._by_device) > 1 and not adapter.dispatches(spec):
            raise NotCovered(
                f"this host has several kinds of GPU, and this {adapter.tool} loads one library",
                "show each process one kind, with CUDA_VISIBLE_DEVICES",
            )

    def cached(self) -> list[Entry]:
        """Return all of the entries, or none. Starts nothing."""
        entries = [self._look_up(device) for device in self._by_device]
        return list(filter(None, entries)) if all(entries) else []

    def obtain(self) -> list[Entry]:
        """Return the entries, after this machine's one download or build of them."""
        settings = self._settings
        journal.keep_manifest(settings, self.sources)
        event, began = Event(self.name, "served"), time.monotonic()
        try:
            entries = self.cached()
            if not entries and self._has_own_build():
                event = event._replace(reason=f"from {self._adapter.tool}'s own build")
            elif not entries:
                with journal.waiting(settings):
                    entries = self._acquire()
                if settings.journal and any(map(self._was_built_here, entries)):
                    event = Event(self.name, "compiled", "", round(time.monotonic() - began, 2))
        except KernelpkgError as error:
            journal.note(settings, Event(self.name, "failed", error.message))
            raise
        for entry in entries[:1]:
            journal.keep_manifest(settings, self.sources, entry.bundle.inputs)
        for entry in entries:
            journal.keep_bundle(settings, entry, self.sources.manifest.version)
        journal.note(settings, event)
        return entries

    def _look_up(self, device: int) -> Entry | None:
        sources = self._by_device[device]
        entry = _given.get(_slot(sources))
        if entry is None or sources.differences(entry.bundle.inputs):
            host, pins = probe.find_host(self._settings, device), read_pins(self._settings.lock)
            found = look_up(Cache(self._settings), Wanted.of(sources), host, pins)
            if entry := found.entry:
                _given[_slot(sources)] = entry
            else:
                self._miss = f"no bundle for {host}: {found.reason}"
        return entry

    def _has_own_build(self) -> bool:
        """Return True if, under `run`, the tool has a hit of its own, which must stay a hit."""
        settings = self._settings
        if not settings.journal or journal.is_recording(settings) or _strict_setting(settings):
            return False
        return self._adapter.has_own_build(self._spec, self.sources)

    def _acquire(self) -> list[Entry]:
        settings, no_jit = self._settings, self._adapter.no_jit_variable
        if os.environ.get(no_jit) and not settings.lock:
            message = f"{self.name} is not in the cache, and {no_jit} is set"
            raise MissError(message, _recording_hint(f"{no_jit}= "))
        if settings.on_miss == "error":
            raise MissError(f"{self.name} is not available: {self._miss}", _recording_hint())
        settings = settings._replace(on_miss="background")  # so that all start before any waits
        started = {
            _slot(sources): Acquisition(Spec(*Wanted.of(sources)), settings, device, is_hooked=True)
            for device, sources in self._by_device.items()
        }
        for slot, acquisition in started.items():
            acquisition.wait()
            _given[slot] = acquisition.require()
        return [_given[slot] for slot in started]

    def _was_built_here(self, entry: Entry) -> bool:
        """Return True if the entry has no label and no lock file, as only a local build has."""
        labels = versions_by_digest(Cache(self._settings), entry.bundle.name)
        return not self._settings.lock and entry.bundle.digest not in labels


def _strict_setting(settings: Settings) -> str | None:
    """Return the name of the setting that forbids compiling, if one does."""
    if settings.lock:
        return "KERNELPKG_LOCK"
    return "KERNELPKG_ON_MISS" if settings.on_miss == "error" else None


def _recording_hint(variables: str = "") -> str:
    """Return how to get a missing module. One that has a model's shapes has only a recording."""
    return (
        f"`{variables}KERNELPKG_ON_MISS=wait kernelpkg record -o recorded -- COMMAND` builds it "
        "here, where COMMAND starts this program; `kernelpkg prewarm recorded` then gets it on "
        "any machine"
    )


def _slot(sources: Sources) -> tuple[str, str, Arch]:
    return sources.manifest.name, sources.key, sources.manifest.archs[0]


def _by_device(sources: Sources, settings: Settings) -> dict[int, Sources]:
    """Map the first GPU of each kind to `sources` with the one arch that it would use."""
    found: dict[tuple[Arch, ...], tuple[int, Sources]] = {}
    for device in range(len(settings.arch or probe.visible_gpus())):
        if suited := narrowed(sources, probe.find_host(settings, device).arch):
            found.setdefault(suited.manifest.archs, (device, suited))
    return dict(found.values())
