"""Every cache, for one command: where each is, and what it is seeded with."""

import json
import os
import threading
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from kernelpkg import log
from kernelpkg.capture import tuning
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.entries import Members, Source
from kernelpkg.capture.folder import Folder, Surveys
from kernelpkg.capture.placement import Place, place_all, work_folder
from kernelpkg.capture.room import Room
from kernelpkg.capture.seeding import link_files, seed, unseed
from kernelpkg.capture.temporary import ABANDONED_AFTER, DRAFT, sweep
from kernelpkg.errors import HostError, KernelpkgError
from kernelpkg.files import write_atomically, writing_to
from kernelpkg.model.bundle import File
from kernelpkg.model.codec import Json
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.startup._kernelpkg.folders import REQUESTS
from kernelpkg.startup._kernelpkg.observer import MODULES, OBSERVED, PLAN

# The tools' default folders depend on these.
_HOME_VARIABLES = ("HOME", "TMPDIR", "LOGNAME", "USER", "XDG_CACHE_HOME", "TRITON_HOME")


class Session:
    """Make one with `open_session`. Fill its folders, and then call `watch`."""

    def __init__(
        self,
        adapters: Sequence[CacheAdapter],
        settings: Settings,
        work: Path,
        places: Mapping[str, Place],
        room: Room,
    ) -> None:
        self.adapters = adapters
        self.work = work  # private to the command; it is also the journal
        self.environment: dict[str, str] = {}
        self.folders: dict[str, list[Folder]] = {}  # by cache; then those that the command chose
        self._settings = settings
        self._places = places
        self._room = room
        self._began = time.monotonic_ns()
        self._touched = time.monotonic()
        self._surveys: Surveys = {}
        self._seeds: dict[str, dict[str, Source]] = {adapter.name: {} for adapter in adapters}
        self._seeding = threading.Lock()
        self._is_closed = False
        for adapter in adapters:
            where = places[adapter.variable]
            self.folders[adapter.name] = [self._folder(adapter, where.folder)]
            if adapter.placement != "fixed" and (where.is_private or where.is_default):
                self._set_defaults(adapter)
                self.environment[adapter.variable] = str(where.folder)

    def restore_tuning(self) -> None:
        """Bring back the results that earlier commands measured on these GPUs."""
        for folder in self._with_kept_results():
            kept = tuning.kept_results(folder.adapter, self._settings)
            try:
                files = {n: (str(path), File("", path.stat().st_size)) for n, path in kept.items()}
                seed(folder, files, self._room, from_bundle=False)
            except (KernelpkgError, OSError) as error:
                log.warn(f"earlier results of {folder.adapter.name} are not used: {error}")

    def link_own_files(self) -> None:
        """Show in each private folder what the tool would have found in its own."""
        for where in self._places.values():
            for source in where.starts_from:
                link_files(source, where.folder)

    def seed(self, adapter: CacheAdapter, files: Members) -> None:
        """Seed a cache now, and each folder that the command moves it to later."""
        with self._seeding:
            if not self._is_closed:
                seed(self.folders[adapter.name][0], files, self._room)
        self._seeds[adapter.name] |= files
        self._set_defaults(adapter)
        if self._settings.offline:
            self.environment |= adapter.sets_offline

    def give_back(self) -> list[str]:
        """Undo the seeding on each file system that ran out of room. Return those caches' names."""
        with self._seeding:
            cramped = [own for own, *_ in self.folders.values() if own.added]
            cramped = [own for own in cramped if self._room.has_run_out(own.path)]
            for folder in cramped:
                unseed(folder)
        return [folder.adapter.name for folder in cramped]

    def list_modules(self, names: Iterable[str], unready: Container[str]) -> None:
        """Tell the command's hooks which modules it was given, and which are ready."""
        ready = {name: name not in unready for name in names}
        with self._seeding, suppress(OSError):
            if not self._is_closed:
                write_atomically(self.work / MODULES, json.dumps(ready).encode())

    def watch(self) -> None:
        """Start to tell what the command writes and reads."""
        for own, *_ in self.folders.values():
            own.watch()

    def follow(self, variable: str, value: str, working_folder: str) -> None:
        """Seed and watch the folder that a process of the command has set a variable to."""
        with self._seeding:
            for adapter in self.adapters:
                if self._is_closed or adapter.variable != variable:
                    continue
                known = self.folders[adapter.name]
                path = Path(working_folder, adapter.folder_in(value))
                if (path / adapter.within).resolve() in (f.path.resolve() for f in known):
                    continue
                known.append(folder := self._folder(adapter, path))
                try:
                    seed(folder, self._seeds[adapter.name], self._room)
                except KernelpkgError as error:
                    log.warn(f"{adapter.name} is not seeded: {error.message}")
                folder.watch()

    def look_again(self) -> None:
        """Forget what the folders held when they were last read."""
        self._surveys.clear()

    def vanished(self) -> list[Path]:
        """Return the folders that the command chose for a cache, and later removed."""
        chosen = (folder for _, *folders in self.folders.values() for folder in folders)
        return sorted({f.path for f in chosen if f.existed and not f.path.exists()})

    def close(self) -> None:
        """Wait for any seeding to end, and allow no more."""
        with self._seeding:
            self._is_closed = True

    def keep_alive(self) -> None:
        """Now and then, show other machines that share the journal's folder that it is in use."""
        if time.monotonic() - self._touched > ABANDONED_AFTER / 24:
            self._touched = time.monotonic()
            with suppress(OSError):
                os.utime(self.work)

    def require_journal(self) -> None:
        """Raise a HostError if the journal has been removed, and the evidence with it."""
        if not (self.work / PLAN).exists():
            raise HostError(f"{self.work} did not last as long as the command")

    def keep_tuning(self) -> None:
        """Keep the results that were measured in private folders."""
        for folder in self._with_kept_results():
            if self._places[folder.adapter.variable].is_private:
                tuning.keep_results(folder, self._settings)

    def plan(self, gates: Sequence[str]) -> Json:
        """Return what the observer in each of the command's Python processes is to do."""
        withdrawn: dict[str, list[str]] = {}
        temporary_in: dict[str, list[str]] = {}
        for adapter in self.adapters:
            temporary_in.setdefault(adapter.variable, []).extend(adapter.temporary_in)
            for module in adapter.chosen_by:
                withdrawn.setdefault(module, []).append(adapter.variable)
        hooks = (item for adapter in self.adapters for item in adapter.hooks.items())
        return {
            "pid": os.getpid(),
            "gates": list(gates),
            "temporary_in": temporary_in,
            "placed": {variable: str(where.folder) for variable, where in self._places.items()},
            "defaults": [variable for variable, where in self._places.items() if where.is_default],
            "home": {name: os.environ.get(name) for name in _HOME_VARIABLES},
            "withdrawn": withdrawn,
            "recording": journal.keeps_manifests(self.work),
            "hooks": [(module, f"{hook.__module__}:{hook.__name__}") for module, hook in hooks],
        }

    def _set_defaults(self, adapter: CacheAdapter) -> None:
        folder = self._places[adapter.variable].folder
        unset = (name for name in adapter.sets if name not in os.environ)
        self.environment |= {name: adapter.sets[name].format(folder=folder) for name in unset}

    def _folder(self, adapter: CacheAdapter, path: Path) -> Folder:
        return Folder(adapter, path / adapter.within, self._began, self._surveys)

    def _with_kept_results(self) -> list[Folder]:
        """Return the folders whose new files are kept, unless the user has named them."""
        return [
            own
            for own, *_ in self.folders.values()
            if own.adapter.is_kept and own.adapter.variable in self.environment
        ]


@contextmanager
def open_session(
    adapters: Sequence[CacheAdapter],
    settings: Settings,
    recording: bool,
    room: Room,
    gates: Sequence[str] = (),
    keep: bool = False,
) -> Iterator[Session]:
    """Place every cache and write the journal. Afterwards, remove the private folders.

    With `keep`, a start that is not a recording keeps what it would take to write one.
    """
    with ExitStack() as cleanup:
        work = work_folder(settings, cleanup)
        with writing_to(work):
            places = place_all(adapters, work, recording, cleanup)
            session = Session(adapters, settings, work, places, room)
            session.environment |= journal.environment(work, recording, keep)
            (work / OBSERVED).mkdir()
            (work / REQUESTS).mkdir()
            (work / PLAN).write_text(json.dumps(session.plan(gates)))
        for folder in {own.path for own, *_ in session.folders.values()}:
            sweep(folder, DRAFT)
        if not recording:
            session.restore_tuning()
        session.link_own_files()
        yield session
