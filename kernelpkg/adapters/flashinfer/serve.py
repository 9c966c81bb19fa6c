"""The bundles for one of FlashInfer's specs: one for each kind of GPU that it is compiled for."""

import os
import time
from collections.abc import Callable
from typing import Any

from kernelpkg.adapters.flashinfer.commands import NotCovered
from kernelpkg.adapters.flashinfer.describe import describe, narrowed
from kernelpkg.adapters.flashinfer.installed import cuda_version
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.labels import versions_by_digest
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.errors import KernelpkgError, MissError
from kernelpkg.host import probe
from kernelpkg.model.arch import Arch
from kernelpkg.runtime import journal
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Spec, Wanted, read_pins
from kernelpkg.sources.local import Sources

# A library is loaded by its path, so all who ask for a module must be given the same entry.
_given: dict[tuple[str, str, Arch], Entry] = {}


class Request:
    """Raises NotCovered for a spec that FlashInfer must build by itself."""

    def __init__(self, spec: Any) -> None:
        settings = load_settings()
        self.sources = describe(spec, cuda_version(settings.cuda))
        self.name = self.sources.manifest.name
        archs = self.sources.manifest.archs
        if not settings.arch and not probe.visible_gpus():
            settings = settings._replace(arch=archs)  # FlashInfer's arch list declares the host
        self._settings = settings
        self._by_device = _by_device(self.sources, settings)
        if not self._by_device:
            raise NotCovered(
                f"it is compiled for {', '.join(map(str, archs)) or 'PTX alone'}, "
                "which does not run on this host",
                "check FLASHINFER_CUDA_ARCH_LIST and KERNELPKG_ARCH",
            )
        if len(self._by_device) > 1 and not hasattr(type(spec), "aot_artifacts"):
            raise NotCovered(
                "this host has several kinds of GPU, and FlashInfer before 0.7 loads one library",
                "show each process one kind, with CUDA_VISIBLE_DEVICES",
            )

    def cached(self) -> list[Entry]:
        """All of the entries or none. Starts nothing."""
        entries = [self._look_up(device) for device in self._by_device]
        return list(filter(None, entries)) if all(entries) else []

    def is_left_to(self, has_own_build: Callable[[], bool]) -> bool:
        """Return True under `run` if the cache misses and the tool's own build is up to date.

        That start would be a hit without kernelpkg, so it must be one with it.
        """
        settings = self._settings
        is_run = settings.journal and not journal.is_recording(settings)
        is_strict = settings.lock or settings.on_miss == "error"
        if not is_run or is_strict or self.cached() or not has_own_build():
            return False
        journal.note(settings, journal.Event(self.name, "served", "from its own earlier build"))
        return True

    def obtain(self) -> list[Entry]:
        """Waits for the machine's one download or build."""
        journal.keep_manifest(self._settings, self.sources)
        event, began = journal.Event(self.name, "served"), time.monotonic()
        try:
            entries = self.cached()
            if not entries:
                entries = self._acquire()
                if self._settings.journal and any(map(self._is_local, entries)):
                    seconds = round(time.monotonic() - began, 2)
                    event = journal.Event(self.name, "compiled", seconds=seconds)
        except KernelpkgError as error:
            journal.note(self._settings, journal.Event(self.name, "failed", error.message))
            raise
        journal.keep_manifest(self._settings, self.sources, entries[0].bundle.inputs)
        journal.note(self._settings, event)
        return entries

    def _look_up(self, device: int) -> Entry | None:
        sources = self._by_device[device]
        entry = _given.get(_slot(sources))
        if entry is None or sources.differences(entry.bundle.inputs):
            host = probe.find_host(self._settings, device)
            pins = read_pins(self._settings.lock)
            if entry := look_up(Cache(self._settings), Wanted.of(sources), host, pins).entry:
                _given[_slot(sources)] = entry
        return entry

    def _acquire(self) -> list[Entry]:
        settings = self._settings
        if os.environ.get("FLASHINFER_DISABLE_JIT") and not settings.lock:
            raise MissError(
                f"{self.name} is not in the cache, and FLASHINFER_DISABLE_JIT is set",
                self._remedy(),
            )
        if settings.on_miss == "error":
            device, sources = next(iter(self._by_device.items()))
            host, pins = probe.find_host(settings, device), read_pins(settings.lock)
            found = look_up(Cache(settings), Wanted.of(sources), host, pins)
            raise MissError(
                f"{self.name} is not available: no bundle for {host}: {found.reason}",
                self._remedy(),
            )
        if settings.on_miss == "wait":
            settings = settings._replace(on_miss="background")  # so that all start before any waits
        started = {
            _slot(sources): Acquisition(Spec(*Wanted.of(sources)), settings, device)
            for device, sources in self._by_device.items()
        }
        for slot, acquisition in started.items():
            acquisition.wait()
            _given[slot] = acquisition.require()
        return [_given[slot] for slot in started]

    def _remedy(self) -> str:
        """Return commands that get this module. Only a recording names one that has shapes."""
        unset = "FLASHINFER_DISABLE_JIT= " if os.environ.get("FLASHINFER_DISABLE_JIT") else ""
        return (
            f"`{unset}KERNELPKG_ON_MISS=wait kernelpkg record -o recorded -- COMMAND` builds it "
            "here, where COMMAND starts this program; `kernelpkg prewarm recorded` then gets it "
            "on any machine"
        )

    def _is_local(self, entry: Entry) -> bool:
        """Only a download leaves a label, and a lock file allows nothing else."""
        labels = versions_by_digest(Cache(self._settings), entry.bundle.name)
        return not self._settings.lock and entry.bundle.digest not in labels


def _slot(sources: Sources) -> tuple[str, str, Arch]:
    return sources.manifest.name, sources.key, sources.manifest.archs[0]


def _by_device(sources: Sources, settings: Settings) -> dict[int, Sources]:
    """For each of the module's archs that a GPU here would use, the first such GPU."""
    found: dict[tuple[Arch, ...], tuple[int, Sources]] = {}
    for device in range(len(settings.arch or probe.visible_gpus())):
        if suited := narrowed(sources, probe.find_host(settings, device).arch):
            found.setdefault(suited.manifest.archs, (device, suited))
    return dict(found.values())
