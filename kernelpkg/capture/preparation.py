"""Seed a session from the modules that `run` was given, and note why any is not used."""

from collections.abc import Sequence
from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.entry import DamagedError, Entry
from kernelpkg.capture import keys
from kernelpkg.capture.adapter import CacheAdapter, adapter_for
from kernelpkg.capture.inputs import parts_of
from kernelpkg.capture.modules import Modules
from kernelpkg.capture.on_disk import OnDisk
from kernelpkg.capture.session import Session
from kernelpkg.errors import HostError, InputError, KernelpkgError, MissError
from kernelpkg.model.bundle import Bundle, File
from kernelpkg.runtime.journal import Event
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec
from kernelpkg.supply.status import ModuleStatus

TUNING_DECLINED = "shipped tuning results are used only with --shipped-tuning"

_NOT_A_CACHE = (
    "its name is not that of a cache, as in NAME/triton, so only kernelpkg.get() can use it"
)


class Preparation:
    """What is done for the command. In place of a session, it may be given why there is none."""

    def __init__(
        self,
        specs: Sequence[Spec | OnDisk],
        adapters: Sequence[CacheAdapter],
        session: Session | KernelpkgError,
        modules: Modules,
        settings: Settings,
    ) -> None:
        self.names = [spec.name for spec in specs]  # an APP's modules are added once it is read
        self.unused = {spec.name: "the command ended before it was ready" for spec in specs}
        self.recorded_keys: dict[str, list[keys.Key]] = {}
        self.app_versions: list[Bundle] = []
        self._specs = specs
        self._adapters = adapters
        self._session = session
        self._modules = modules
        self._settings = settings
        self._faults: dict[str, KernelpkgError] = {}
        self._declined: dict[str, str] = {}
        self._seeded: dict[str, str] = {}  # the cache of each module that was seeded

    def carry_out(self, has_started: bool = False) -> None:
        """Get each module and seed each cache.

        Before the command has started, this raises for bad input, and for a miss under
        ON_MISS=error. Any other trouble makes a cold start.
        """
        is_strict = self._settings.on_miss == "error"
        try:
            self._seed_all()
        except Exception as error:
            if is_strict or (isinstance(error, InputError) and not has_started):
                raise
            log.warn(f"starting cold: {error}")
            self.unused = dict.fromkeys(self.unused, str(getattr(error, "message", error)))
            return
        if self._faults and is_strict:
            raise MissError(
                "; ".join(f"{name}: {error.message}" for name, error in self._faults.items()),
                f"{next(iter(self._faults.values())).hint}, or unset KERNELPKG_ON_MISS",
            )
        for name, fault in self._faults.items():
            verb = "building" if self._modules.is_building(name) else "starting without"
            log.warn(f"{verb} {name}: {fault.message}")
        self.unused = self._declined | {name: e.message for name, e in self._faults.items()}

    def with_builds(self, events: Sequence[Event]) -> list[Event]:
        """Return `events`, with each module that was built ahead of its use as compiled."""
        served = {e.name for e in events if e.outcome == "served" and not e.reason}
        built = self._modules.built_ahead(served)
        ahead = "ahead of its use"
        return [Event(e.name, "compiled", ahead) if e.name in built else e for e in events]

    def unused_after(self, events: Sequence[Event]) -> dict[str, str]:
        """Return `unused`, less the `files` modules that `kernelpkg.get()` has used after all."""
        served = {event.name for event in events if event.outcome == "served"}
        return {n: why for n, why in self.unused.items() if why != _NOT_A_CACHE or n not in served}

    def _seed_all(self) -> None:
        try:
            self._take(self._specs)
        finally:
            emptied = self._session.give_back() if isinstance(self._session, Session) else []
            self._modules.give_back()
        for name in (name for name, cache in self._seeded.items() if cache in emptied):
            self._faults[name] = HostError("its disk ran out of room, so it was removed again")

    def _take(self, specs: Sequence[Spec | OnDisk]) -> None:
        specs = [spec for spec in specs if not self._declines(spec.name)]
        wants = self._modules.wants([spec for spec in specs if isinstance(spec, Spec)])
        self._use_on_disk([spec for spec in specs if isinstance(spec, OnDisk)])
        # Seeding hashes what it copies, so only a cache that proves damaged is read twice.
        statuses = self._modules.obtain(wants, self._damage_unless_seeded)
        if damaged := self._use([s for s in statuses if not (s.bundle and s.bundle.is_app)]):
            for status in damaged:
                self._faults.pop(status.wanted.name, None)
            self._use(self._modules.obtain([ModuleStatus(s.wanted, s.host) for s in damaged]))
        self._modules.build_ahead(statuses)
        for status in {status.wanted.name: status for status in statuses}.values():
            if status.entry and status.entry.bundle.is_app:
                self.app_versions.append(status.entry.bundle)
                self._take_version(status.entry, fits=True)
            elif nearest := self._modules.nearest_version(status):
                self._take_version(nearest, fits=False)

    def _take_version(self, version: Entry, fits: bool) -> None:
        """Take the modules of an APP. Of a version for another host, take only the JITs'."""
        parts, faults = parts_of(version, self._adapters, fits)
        self._faults |= faults
        self.names += (part.name for part in parts)
        self._take(parts)

    def _use_on_disk(self, recordings: Sequence[OnDisk]) -> None:
        mismatches = [recording.mismatch(self._modules.hosts()) for recording in recordings]
        met = {r.name for r, mismatch in zip(recordings, mismatches, strict=True) if not mismatch}
        for recording, mismatch in zip(recordings, mismatches, strict=True):
            try:
                if not mismatch:
                    self._seed(recording.name, recording.adapter, recording.top, recording.files())
                elif recording.name not in met:
                    self._faults[recording.name] = mismatch
            except KernelpkgError as error:
                self._faults[recording.name] = error

    def _use(self, statuses: Sequence[ModuleStatus]) -> list[ModuleStatus]:
        """Seed the caches among these modules, and return those whose bundle is damaged."""
        damaged = []
        met = {status.wanted.name for status in statuses if status.entry}
        for status in statuses:
            name, entry = status.wanted.name, status.entry
            adapter = adapter_for(name, entry.bundle.files if entry else (), self._adapters)
            if entry is None:
                if status.error and not (adapter and name in met):  # recorded for another arch
                    self._faults[name] = status.error
            elif entry.bundle.kind == "files" and adapter is None:
                self._declined[name] = _NOT_A_CACHE
            elif entry.bundle.kind == "files" and adapter:
                try:
                    self._seed(name, adapter, entry.path, entry.bundle.files_in(entry.parts))
                except KernelpkgError as error:
                    self._faults[name] = error
                    damaged += [status] * isinstance(error, DamagedError)
        return damaged

    def _seed(self, name: str, adapter: CacheAdapter, top: Path, files: dict[str, File]) -> None:
        if not isinstance(self._session, Session):
            raise self._session
        if files.pop(keys.FILE_NAME, None):
            self.recorded_keys.setdefault(adapter.name, []).extend(keys.read(top / keys.FILE_NAME))
        if members := adapter.members(files):
            start = f"{top}/"
            self._session.seed(adapter, {n: (start + p, files[p]) for n, p in members.items()})
            self._seeded[name] = adapter.name
        else:
            self._declined[name] = f"none of its files is one that {adapter.name} keeps"

    def _declines(self, name: str) -> bool:
        adapter = adapter_for(name, (), self._adapters)
        if adapter and adapter.is_tuning and not self._settings.shipped_tuning:
            self._declined[name] = TUNING_DECLINED
        return name in self._declined

    def _damage_unless_seeded(self, entry: Entry) -> str | None:
        bundle = entry.bundle
        is_cache = bundle.kind == "files" and adapter_for(bundle.name, bundle.files, self._adapters)
        return None if is_cache and not bundle.is_app else entry.damage()
