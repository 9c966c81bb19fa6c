"""Record the modules that a command got from `kernelpkg.get()`: its own, and its libraries'.

Each is copied with the files that its build reads, in their layout, so that it keeps its recipe
key. A bundle that came from the library is not the recorder's to vouch for, so it is never
published under the module's name: a vendored one stays beside the recorded manifest, and one from
the module's own registry is fetched from there again. Of a `name==version`, only that is recorded.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import segments_of
from kernelpkg.capture.recording import Bundles, Label, Recorded
from kernelpkg.errors import KernelpkgError
from kernelpkg.model import codec, refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import RECORD_NAME, Bundle
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.asked import Asked
from kernelpkg.sources import recorded
from kernelpkg.sources.find import Spec, Wanted
from kernelpkg.sources.hashing import hash_source
from kernelpkg.sources.local import VENDORED, Sources
from kernelpkg.sources.snapshot import own_inputs

Pause = Callable[[], bool]  # waits a moment, and returns True to give up


class Libraries:
    """The modules that were asked for. Making this starts to get those that have no bundle."""

    def __init__(self, modules: Sequence[Asked]) -> None:
        self.names = {module.wanted.name for module in modules}
        ready_last = sorted(modules, key=lambda module: bool(module.entry))
        self._modules = {(_identity(m.wanted), m.arch): m for m in ready_last}
        self._started: dict[tuple[str, Arch], Acquisition] = {}
        for slot, module in self._modules.items():
            try:
                if not module.entry:
                    self._started[slot] = _start(module)
            except KernelpkgError as error:  # as under ON_MISS=error
                _warn_of_no_bundle(module.wanted, error)

    def pending(self) -> list[str]:
        return [started.name for started in self._started.values() if started.state == "pending"]

    def wait(self, pause: Pause) -> None:
        """Wait for the pending modules, and warn of each that is left with no bundle.

        That is no error: the command has done without it too.
        """
        if pending := self.pending():
            log.info(f"waiting for {', '.join(pending)}, to record it whole")
        while self.pending() and not pause():
            pass
        while self._started:
            slot, started = self._started.popitem()
            self._modules[slot] = self._modules[slot]._replace(entry=started.entry)
            if not started.entry:
                _warn_of_no_bundle(self._modules[slot].wanted, started.error)

    def variants(self, name: str) -> dict[str, Recorded | Label]:
        """Return what to write for a name: by identity, each set of sources and each version."""
        groups: dict[str, list[Asked]] = {}
        for (identity, _), module in self._modules.items():
            if module.wanted.name == name and (module.wanted.sources or _is_module(module.entry)):
                groups.setdefault(identity, []).append(module)
        return {identity: _recorded(group) for identity, group in groups.items()}

    def bundles(self, name: str) -> Bundles:
        """Return those of a name's bundles that an APP may list."""
        return {
            entry.path if wanted.sources else _pin(wanted, entry.bundle): wanted.version
            for wanted, _, _, entry in self._modules.values()
            if entry and wanted.name == name and _is_module(entry) and _is_the_operators(entry)
        }


def _pin(wanted: Wanted, bundle: Bundle) -> Pin:
    return Pin(wanted.name, wanted.version, bundle.target, bundle.key, bundle.digest)


def _identity(wanted: Wanted) -> str:
    """Return a digest that equal sources share, wherever they are, or else that of the label."""
    if (sources := wanted.sources) is None:
        return codec.digest_of([wanted.name, wanted.version])
    own = sources.roots[refs.OWN]
    digests = {os.path.relpath(path, own): hash_source(path) for path in own_inputs(sources)}
    return codec.digest_of([sources.manifest.to_table(), sources.key, digests])


def _start(module: Asked) -> Acquisition:
    settings = module.settings._replace(journal=None)
    if settings.on_miss == "wait":
        settings = settings._replace(on_miss="background")
    return Acquisition(Spec(*module.wanted), settings)


def _warn_of_no_bundle(wanted: Wanted, error: KernelpkgError | None) -> None:
    why = error.message if error else "the wait for it was ended"
    if wanted.sources:
        log.warn(f"{wanted.name} is recorded, but was never ready: {why}")
    else:
        log.warn(
            f"the recording lacks {wanted.name}=={wanted.version}, which was never ready: {why}; "
            "record again with a registry that has it"
        )


def _is_module(entry: Entry | None) -> bool:
    """Return False for no bundle, and for an APP, whose caches `run` would seed."""
    return bool(entry and not entry.bundle.is_app)


def _is_the_operators(entry: Entry) -> bool:
    """Return True for a bundle that was built here, or came from one of the user's registries."""
    return not entry.is_vendored and entry.path.parents[1].name in segments_of(entry.bundle.name)


def _recorded(group: Sequence[Asked]) -> Recorded | Label:
    """Return what to write for one module, which these processes asked for."""
    if (sources := (wanted := group[0].wanted).sources) is None:
        return Label(wanted.name, wanted.version)
    files = dict(item for m in group for item in _files_of(m.wanted.sources or sources, m.entry))
    depth = max((name.split("/").count("..") for name in files), default=0)
    within = "/".join(sources.roots[refs.OWN].split("/")[-depth:]).lstrip("/") if depth else ""

    def contents() -> Iterator[tuple[str, bytes]]:
        for name, source in files.items():
            content = source if isinstance(source, bytes) else source.read_bytes()
            yield os.path.normpath(os.path.join(within, name)), content

    manifest = _portable(sources.manifest, sources.roots)
    if manifest.kind != "files":
        archs = {_arch_of(module, manifest) for module in group}
        manifest = manifest._replace(archs=tuple(sorted(archs)), cuda=(), torch=())
    return Recorded(manifest, contents(), within=within)


def _files_of(sources: Sources, entry: Entry | None) -> Iterator[tuple[str, Path | bytes]]:
    """Yield a module's files, by their paths from its manifest's folder."""
    for path in own_inputs(sources):
        yield os.path.relpath(path, sources.roots[refs.OWN]), Path(path)
    if entry is None:
        return
    for ref, digest in entry.bundle.inputs.files.items():  # such as a library, or a computed name
        if refs.split(ref)[0] == refs.OWN and hash_source(path := sources.locate(ref)) == digest:
            yield os.path.normpath(ref), Path(path)
    if sources.manifest.kind != "files":
        notes = recorded.encode_inputs(sources.manifest, entry.bundle.inputs, entry.bundle.requires)
        yield recorded.FILE_NAME, notes
    for name in (RECORD_NAME, *entry.bundle.files) if entry.is_vendored else ():
        yield f"{Path(FILE_NAME).stem}{VENDORED}/{entry.path.name}/{name}", entry.path / name


def _arch_of(module: Asked, manifest: Manifest) -> Arch:
    """Return the arch that was used or, with no bundle, the manifest's best for that GPU."""
    if module.entry and module.entry.bundle.target.arch:
        return module.entry.bundle.target.arch
    return module.arch.best_of(manifest.archs) or module.arch


def _portable(manifest: Manifest, roots: refs.Roots) -> Manifest:
    """Return a bound manifest with its absolute paths back, which only `bind` may number."""
    kept = {name: top if name.isdecimal() else f"${{{name}}}" for name, top in roots.items()}
    return manifest.rewrite(lambda r: refs.expand(r, kept), lambda flag: refs.expand(flag, kept))
