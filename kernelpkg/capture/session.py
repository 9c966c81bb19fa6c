"""Every cache, for one command: where each is, and what it is seeded with."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.capture import tuning
from kernelpkg.capture.adapter import JOURNAL_PREFIX, CacheAdapter
from kernelpkg.capture.folder import Folder
from kernelpkg.capture.placement import Place, place
from kernelpkg.capture.seeding import link_files, seed
from kernelpkg.errors import HostError
from kernelpkg.files import writing_to
from kernelpkg.model.codec import Json
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings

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
    ) -> None:
        self.adapters = adapters
        self.work = work  # private to the command; it is also the journal
        self.environment: dict[str, str] = {}
        self.folders: dict[str, list[Folder]] = {}  # by cache; then those that the command chose
        self._settings = settings
        self._places = places
        self._began = time.monotonic_ns()
        self._seeds: dict[str, dict[str, Path]] = {adapter.name: {} for adapter in adapters}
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
            seed(folder, tuning.kept_results(folder.adapter, self._settings), from_bundle=False)

    def link_own_files(self) -> None:
        """Show in each private folder what the tool would have found in its own."""
        for where in self._places.values():
            for source in where.starts_from:
                link_files(source, where.folder)

    def seed(self, adapter: CacheAdapter, files: Mapping[str, Path]) -> None:
        """Seed a cache now, and each folder that the command moves it to later."""
        self._seeds[adapter.name] |= files
        self._set_defaults(adapter)
        if self._settings.offline:
            self.environment |= adapter.sets_offline
        with self._seeding:
            if not self._is_closed:
                seed(self.folders[adapter.name][0], files)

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
                    seed(folder, self._seeds[adapter.name])
                except HostError as error:
                    log.warn(f"{adapter.name} is not seeded: {error.message}")
                folder.watch()

    def vanished(self) -> list[Path]:
        """Return the folders that the command chose for a cache, and later removed."""
        chosen = (folder for _, *folders in self.folders.values() for folder in folders)
        return sorted({f.path for f in chosen if f.existed and not f.path.exists()})

    def close(self) -> None:
        """Wait for any seeding to end, and allow no more."""
        with self._seeding:
            self._is_closed = True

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
            "recording": journal.is_recording(self._settings._replace(journal=self.work)),
            "hooks": [(module, f"{hook.__module__}:{hook.__name__}") for module, hook in hooks],
        }

    def _set_defaults(self, adapter: CacheAdapter) -> None:
        folder = self._places[adapter.variable].folder
        unset = (name for name in adapter.sets if name not in os.environ)
        self.environment |= {name: adapter.sets[name].format(folder=folder) for name in unset}

    def _folder(self, adapter: CacheAdapter, path: Path) -> Folder:
        return Folder(adapter, path / adapter.within, self._began)

    def _with_kept_results(self) -> list[Folder]:
        """Return the folders whose new files are kept, unless the user has named them."""
        return [
            own
            for own, *_ in self.folders.values()
            if own.adapter.is_kept and own.adapter.variable in self.environment
        ]


@contextmanager
def open_session(
    adapters: Sequence[CacheAdapter], settings: Settings, recording: bool
) -> Iterator[Session]:
    """Place every cache, and afterwards remove the private folders."""
    parent = Path(tempfile.gettempdir())
    if os.statvfs(parent).f_flag & os.ST_NOEXEC:  # Triton loads its launchers from its cache
        parent = Cache(settings).folder("runs")
    with ExitStack() as cleanup:
        with writing_to(parent):
            folder = tempfile.TemporaryDirectory(
                prefix=JOURNAL_PREFIX, dir=parent, ignore_cleanup_errors=True
            )
            work = Path(cleanup.enter_context(folder))
            places: dict[str, Place] = {}
            for adapter in adapters:  # of those that share a variable, the first one decides
                if adapter.variable not in places:
                    places[adapter.variable] = place(adapter, work, recording, cleanup)
        session = Session(adapters, settings, work, places)
        session.environment |= journal.environment(work, recording)
        yield session
