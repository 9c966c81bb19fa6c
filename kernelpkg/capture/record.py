"""`kernelpkg record`: run a command, and keep what it compiled, tuned and fetched."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.capture import keys, secrets
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.child import Command, Ending, is_told_to_stop
from kernelpkg.capture.entries import by_entry, relocated
from kernelpkg.capture.evidence import Evidence, gather
from kernelpkg.capture.folder import Folder, walk
from kernelpkg.capture.libraries import Libraries, Pause
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.recording import (
    Bundles,
    Label,
    Recorded,
    holds_recording,
    prepare_output,
    secret_error,
    write_module,
)
from kernelpkg.capture.room import Room
from kernelpkg.capture.session import Session, open_session
from kernelpkg.capture.supervise import supervise
from kernelpkg.capture.verdict import judge
from kernelpkg.errors import HostError, InputError, KernelpkgError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.runtime import asked, journal
from kernelpkg.settings import Settings


class Output(NamedTuple):
    folder: Path
    prefix: str  # of the caches' module names
    version: str | None  # their label


class Recording(NamedTuple):
    ending: Ending
    folder: Path
    manifests: list[Path]
    bundles: Bundles
    errors: list[KernelpkgError]  # one for each thing that could not be recorded


def record(
    command: Command, output: Output, adapters: Sequence[CacheAdapter], settings: Settings
) -> Recording:
    """Run the command with empty caches, and write a module for each one that it filled."""
    prepare_output(output.folder)
    with open_session(adapters, settings, True, Room()) as session:
        session.watch()
        watcher = ProcessWatcher(session.work, find_secrets=True)
        ending = supervise(command, session, watcher)
        if ending.failed and holds_recording(output.folder):
            log.warn(f"the command failed, so the recording in {output.folder} is left as it was")
            return Recording(ending, output.folder, [], {}, [])
        evidence = gather(session, watcher.sightings)
        while is_told_to_stop(0):  # those were meant for the command
            pass
        libraries = Libraries(asked.read(session.work, settings))
        pause = (lambda: True) if ending.failed else is_told_to_stop
        result = write_recording(
            ending, command, output, session, evidence, watcher, settings, libraries, pause
        )
        _warn_of_gaps(result, session, evidence, settings)
        if watcher.is_compiling:
            log.warn("the command ended during a compile, so the recording is incomplete")
    return result


def write_recording(
    ending: Ending,
    command: Command,
    output: Output,
    session: Session,
    evidence: Evidence,
    watcher: ProcessWatcher,
    settings: Settings,
    libraries: Libraries,
    pause: Pause,
) -> Recording:
    """Write each module that was loaded or asked for, and one for each cache that was added to.

    The wait for `libraries` comes after the rest is written, since a kill may end it.
    """
    hidden = secrets.in_environment(os.environ) | secrets.in_words(command.argv)
    hidden |= secrets.in_words(evidence.assignments)
    result = Recording(ending, output.folder, [], {}, [])
    writer = _Writer(output, settings, hidden | watcher.secrets, result)
    jits = journal.recorded_modules(session.work)

    def write_modules(names: Iterable[str]) -> None:
        for name in sorted(names):
            kept = {i: Recorded(m, _files_of(top)) for i, (m, top) in jits.get(name, {}).items()}
            bundles = journal.recorded_bundles(session.work, name) | libraries.bundles(name)
            if variants := kept | libraries.variants(name):
                writer.write_module(name, variants, bundles)

    write_modules(jits.keys() - libraries.names)
    writer.note_gaps(session.work)
    for folders in session.folders.values():
        writer.write_cache(folders, evidence)
    libraries.wait(pause)
    write_modules(libraries.names)
    return result


class _Writer:
    """Writes each module into `output`, and adds its manifest or its error to `result`."""

    def __init__(
        self, output: Output, settings: Settings, hidden: Mapping[str, str], result: Recording
    ) -> None:
        self._output = output
        self._settings = settings
        self._secrets = hidden
        self._result = result

    def write_module(
        self, name: str, variants: Mapping[str, Recorded | Label], bundles: Bundles
    ) -> None:
        """Write a module of a JIT or of `kernelpkg.get()`, whose variants are given by identity."""
        try:
            self._write(name, variants)
            self._result.bundles.update(bundles)
        except KernelpkgError as error:
            self._fail(name, error)

    def note_gaps(self, work: Path) -> None:
        """Say which modules the recording lacks."""
        events = journal.read(work)
        if prebuilt := sum(event.reason == journal.FROM_WHEEL for event in events):
            log.warn(
                f"the recording leaves out what came {journal.FROM_WHEEL} (modules: {prebuilt}); "
                "for pods with a lock file or without that wheel, record with "
                "KERNELPKG_FLASHINFER_WHEEL=0"
            )
        for event in events:
            if event.outcome == "not covered":
                hint = "it will be compiled wherever it runs; the other manifests are good"
                message = f"{event.name} is not covered: {event.reason}"
                self._result.errors.append(KernelpkgError(message, hint))

    def write_cache(self, folders: Sequence[Folder], evidence: Evidence) -> None:
        adapter = folders[0].adapter
        try:
            entries = by_entry(adapter, _captured(folders, evidence.used.get(adapter.name, set())))
            files = [
                file for e, members in entries.items() for file in self._read(adapter, e, members)
            ]
            if files:
                if found := evidence.keys.get(adapter.name):
                    files.append((f"files/{keys.FILE_NAME}", keys.encode(found)))
                manifest = self._manifest(adapter)
                self._write(manifest.name, {"": Recorded(manifest, files)})
        except KernelpkgError as error:
            self._fail(adapter.name, error)

    def _read(
        self, adapter: CacheAdapter, entry: str, members: Mapping[str, Path]
    ) -> list[tuple[str, bytes]]:
        """Return all of an entry's files, or none if one is unfinished or holds a secret."""
        try:
            contents = {n: relocated(adapter, members[n].read_bytes(), f"/{n}") for n in members}
        except (OSError, ValueError) as error:
            log.warn(f"{adapter.name}: {entry} is unfinished, and is left out: {error}")
            return []
        for name, content in contents.items():
            if refusal := secret_error(name, content, self._secrets):
                self._fail(f"an entry of {adapter.name}", refusal)
                return []
        return [(f"files/{name}", content) for name, content in contents.items()]

    def _manifest(self, adapter: CacheAdapter) -> Manifest:
        host, *others = find_hosts(self._settings)
        if others:
            raise InputError(
                "this host has several kinds of GPU, and a cache does not say which it is for",
                "show the command one kind, with CUDA_VISIBLE_DEVICES",
            )
        requires = adapter.requirements(host)
        if adapter.is_tuning and "gpu" not in requires:
            raise HostError(
                f"{adapter.name} holds tuning results, and the GPU's model is unknown",
                "declare it, as in KERNELPKG_GPU='NVIDIA H200'",
            )
        packages = [name for name in adapter.binds if name.startswith("package:")]
        if packages and not requires.keys() & packages:
            log.warn(
                f"{adapter.name} is bound to no library's version, since this Python has no "
                f"{packages[0].partition(':')[2]}; run kernelpkg from the command's own environment"
            )
        return Manifest(
            f"{self._output.prefix}/{adapter.name}",
            self._output.version or "",
            ("files",),
            kind="files",
            archs=(host.arch._replace(suffix=""),),
            generated=True,
            requires=requires,
        )

    def _write(self, name: str, variants: Mapping[str, Recorded | Label]) -> None:
        paths = write_module(name, variants, self._output.folder, self._secrets)
        self._result.manifests.extend(paths)

    def _fail(self, what: str, error: KernelpkgError) -> None:
        self._result.errors.append(
            KernelpkgError(f"cannot record {what}: {error.message}", error.hint)
        )


def _captured(folders: Sequence[Folder], used: set[str]) -> dict[str, Path]:
    """Return all the files of each entry that was written to or loaded. The first folder wins."""
    files: dict[str, Path] = {}
    for folder in reversed(folders):
        adapter, top = folder.adapter, f"{folder.path}/"
        loaded = [path.removeprefix(top) for path in used if path.startswith(top)]
        entries = set(map(adapter.entry_of, filter(adapter.holds, [*folder.written(), *loaded])))
        held = (name for name in walk(folder.path) if adapter.holds(name)) if entries else ()
        files |= {name: folder.path / name for name in held if adapter.entry_of(name) in entries}
    return files


def _files_of(folder: Path) -> Iterator[tuple[str, bytes]]:
    return ((name, (folder / name).read_bytes()) for name in walk(folder) if name != FILE_NAME)


def _warn_of_gaps(
    result: Recording, session: Session, evidence: Evidence, settings: Settings
) -> None:
    """Warn of what a start from this recording will still have to do."""
    uncovered = [item for item in judge(session.folders, evidence, {})[1] if not item.covered]
    for tool, caller in dict.fromkeys((item.tool, item.caller) for item in uncovered):
        started = f", which {caller} started" if caller else ""
        log.warn(f"the recording lacks the work of {tool}{started}: kernelpkg does not cover it")
    for folders in session.folders.values():
        for folder in folders:
            adapter = folder.adapter  # downloads are recorded when they are loaded
            if adapter.files and adapter.verb != "fetched" and folder.has_older_files():
                log.warn(
                    f"the recording lacks what was in {folder.path}; empty that and record again"
                )
    for event in journal.read(session.work):
        if event.outcome == "missed" and settings.on_miss == "background":
            log.warn(
                f"{event.name} was not ready when the command asked for it; if the command ran a "
                "fallback in its place, record again"
            )
    for path in session.vanished():
        log.warn(f"the recording lacks what was in {path}, which the command removed")
    if result.ending.failed:
        log.warn("the command failed, so the recording may be incomplete")
    elif not result.manifests and not result.errors:
        log.warn("the command compiled nothing that kernelpkg can record")
