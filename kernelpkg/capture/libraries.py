"""Record the modules that a command got from `kernelpkg.get()`: its own, and its libraries'.

Each is copied with the files that its build reads, in their layout, so that it keeps its recipe
key. A bundle that came from the library is not the recorder's to vouch for, so it is never
published under the module's name: a vendored one stays beside the recorded manifest, and one from
the module's own registry is fetched from there again.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache.entry import Entry, open_entry
from kernelpkg.cache.layers import segments_of
from kernelpkg.capture.folder import walk
from kernelpkg.capture.recording import Recorded
from kernelpkg.errors import FormatError, InputError, KernelpkgError, MissError
from kernelpkg.model import refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import RECORD_NAME
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.runtime import asked
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.asked import Asked
from kernelpkg.settings import Settings
from kernelpkg.sources import recorded
from kernelpkg.sources.find import Spec, Wanted
from kernelpkg.sources.hashing import hash_source
from kernelpkg.sources.local import VENDORED, bind

Pause = Callable[[], bool]  # waits a moment, and returns True to give up


class Use(NamedTuple):
    """A module that was asked for on one GPU, and its bundle or why there is none."""

    module: Asked
    entry: Entry | None
    error: KernelpkgError | None = None

    @property
    def is_publishable(self) -> bool:
        """True for a bundle that was built here, or came from one of the operator's registries."""
        names = segments_of(self.module.manifest.name)
        entry = self.entry
        return bool(entry and not entry.is_vendored and entry.path.parents[1].name in names)


def gather(work: Path, settings: Settings, pause: Pause) -> list[Use]:
    """Return the modules in a journal, after waiting for those that were not yet ready."""
    modules = asked.read(work)
    uses = {(m.identity, m.arch): Use(m, None) for m in modules}
    for module in modules:
        with suppress(FormatError):  # gc has removed it, so get it again
            if module.entry:
                uses[module.identity, module.arch] = Use(module, open_entry(module.entry))
    started = {slot: _start(use.module, settings) for slot, use in uses.items() if not use.entry}
    pending = [a for a in started.values() if isinstance(a, Acquisition) and a.state == "pending"]
    if pending:
        log.info(f"waiting for {', '.join(a.name for a in pending)}, to record it whole")
    while any(acquisition.state == "pending" for acquisition in pending) and not pause():
        pass
    for slot, outcome in started.items():
        if isinstance(outcome, KernelpkgError):
            uses[slot] = uses[slot]._replace(error=outcome)
        else:
            late = MissError("it was not ready in time", "record again")
            error = None if outcome.entry else outcome.error or late
            uses[slot] = uses[slot]._replace(entry=outcome.entry, error=error)
    return list(uses.values())


def variants(uses: Sequence[Use]) -> dict[str, dict[str, Recorded]]:
    """Return what to write for each name: by identity, a module for each set of sources."""
    groups: dict[str, list[Use]] = {}
    for use in uses:
        groups.setdefault(use.module.identity, []).append(use)
    found: dict[str, dict[str, Recorded]] = {}
    for identity, group in groups.items():
        found.setdefault(group[0].module.manifest.name, {})[identity] = _recorded(group)
    return found


def _start(module: Asked, settings: Settings) -> Acquisition | KernelpkgError:
    """Start to get a module as the command did, or from its copy if its own files are gone."""
    on_miss = "error" if settings.on_miss == "error" else "background"
    settings = settings._replace(arch=(module.arch,), cuda=module.cuda, on_miss=on_miss)
    failure: KernelpkgError = MissError("its files changed as it was asked for", "record again")
    for roots in (module.roots, module.roots | {refs.OWN: module.copy}):
        try:
            if (sources := bind(module.manifest, roots, module.vendored)).key == module.key:
                return Acquisition(Spec(*Wanted.of(sources)), settings._replace(journal=None))
        except InputError as error:
            failure = error
        except KernelpkgError as error:
            return error
    return failure


def _recorded(group: Sequence[Use]) -> Recorded:
    module = group[0].module
    files = dict(item for use in group for item in _files_of(use))
    depth = max((name.split("/").count("..") for name in files), default=0)
    within = "/".join(module.roots[refs.OWN].split("/")[-depth:]).lstrip("/") if depth else ""

    def contents() -> Iterator[tuple[str, bytes]]:
        for name, source in files.items():
            content = source if isinstance(source, bytes) else source.read_bytes()
            yield os.path.normpath(os.path.join(within, name)), content

    manifest = _portable(module.manifest, module.roots)
    if manifest.kind != "files":
        manifest = manifest._replace(archs=tuple(sorted(set(map(_arch_of, group)))), cuda=())
    return Recorded(manifest, contents(), within=within)


def _files_of(use: Use) -> Iterator[tuple[str, Path | bytes]]:
    """Yield a module's files, by their paths from its manifest's folder."""
    module, entry = use.module, use.entry
    for name in walk(module.files):
        yield os.path.relpath(module.files / name, module.copy), module.files / name
    if entry is None:
        return
    for ref, digest in entry.bundle.inputs.files.items():  # such as a library, or a computed name
        path = refs.locate(ref, module.roots) if refs.split(ref)[0] == refs.OWN else None
        if path and hash_source(path) == digest:
            yield os.path.normpath(ref), Path(path)
    if module.manifest.kind != "files":
        yield recorded.FILE_NAME, recorded.encode_inputs(module.manifest, entry.bundle.inputs)
    for name in (RECORD_NAME, *entry.bundle.files) if entry.is_vendored else ():
        yield f"{Path(FILE_NAME).stem}{VENDORED}/{entry.path.name}/{name}", entry.path / name


def _arch_of(use: Use) -> Arch:
    """Return the arch that was used or, with no bundle, the manifest's best for that GPU."""
    if use.entry and use.entry.bundle.target.arch:
        return use.entry.bundle.target.arch
    fitting = (arch for arch in use.module.manifest.archs if arch.runs_on(use.module.arch))
    return min(fitting, key=lambda arch: arch.preference, default=use.module.arch)


def _portable(manifest: Manifest, roots: refs.Roots) -> Manifest:
    """Return a bound manifest with its absolute paths back, which only `bind` may number."""
    kept = {name: top if name.isdecimal() else f"${{{name}}}" for name, top in roots.items()}
    return manifest.rewrite(lambda r: refs.expand(r, kept), lambda flag: refs.expand(flag, kept))
