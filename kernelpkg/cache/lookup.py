"""Find a module among its vendored bundles and in the cache. This only reads files."""

import operator
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelpkg import log
from kernelpkg.cache import index_state
from kernelpkg.cache.entry import DamagedError, Entry, open_entry, vendored_digest, vendored_folders
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError, MissError
from kernelpkg.files import list_folder
from kernelpkg.model import refs
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.host import Host, Target
from kernelpkg.model.identity import recipe_differences, summarise
from kernelpkg.model.lockfile import Pins
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.resolve import Candidate, Verdict, resolve
from kernelpkg.model.user_toml import suggest
from kernelpkg.sources.find import Wanted
from kernelpkg.sources.local import Sources

if TYPE_CHECKING:
    from kernelpkg.model.yank import Yank

RELOCK = "publish it and write the lock file again, or go without --lock and KERNELPKG_LOCK"
_MANY_INPUTS = 200
_OTHER_RECIPES = 3  # how many are compared to explain a miss


class Lookup(NamedTuple):
    entry: Entry | None
    trace: tuple[Verdict, ...]
    damaged: tuple[tuple[Path, str], ...] = ()  # each damaged entry that was met, and its fault

    @property
    def reason(self) -> str:
        """Return why the lookup missed."""
        return summarise(list(map(str, self.trace))) or "not in the cache"


def look_up(
    cache: Cache,
    wanted: Wanted,
    host: Host,
    pins: Pins = None,
    yanks: Callable[[], Collection["Yank"]] | None = None,
    check: Callable[[Entry], str | None] = Entry.damage,
) -> Lookup:
    """Find the best matching, undamaged entry for `host`. `yanks` overrides the remembered ones.

    `check` returns an entry's damage. A caller that hashes each file as it reads it may skip that.
    """
    known = pinned(wanted, pins)
    numbers: dict[str, int] = {}
    if known is None and wanted.sources is None:
        known, numbers = _labelled(cache, wanted)
    keys = [wanted.sources.key] if wanted.sources else sorted(set((known or {}).values()))
    cached = (folder for name in wanted.filed_as for folder in _folders(cache, name, keys))
    entries, unreadable = _open_all([*vendored_folders(wanted.sources), *cached])
    damaged = [(at, e.message) for at, e in unreadable.items() if isinstance(e, DamagedError)]
    if wanted.sources is None:
        entries = {at: e for at, e in entries.items() if e.bundle.digest in (known or ())}

    def objection(candidate: Candidate) -> str | None:
        entry = entries[candidate.where]
        if missing := entry.bundle.parts_for([host.arch]) - entry.parts:
            return f"lacks the files for {', '.join(sorted(map(str, missing)))}"
        try:
            yanked = yanks() if yanks else known_yanks(cache, wanted)
        except FormatError as error:
            if pins is None:
                return error.message
            yanked = ()

        def mismatch() -> str | None:
            return rejection_reason(entry.bundle, wanted, host, yanked, pins is not None)

        def damage() -> str | None:
            if fault := check(entry):
                damaged.append((entry.path, fault))
            return fault

        if len(entry.bundle.inputs.files) < _MANY_INPUTS:
            return mismatch() or damage()
        from kernelpkg.threads import in_parallel  # too slow an import for a small hit

        # A large library takes as long to hash as its headers do, so hash both at once.
        return next(filter(None, in_parallel(operator.call, (mismatch, damage), 2)), None)

    newest_first = sorted(entries.values(), key=lambda e: -numbers.get(e.bundle.digest, 0))
    candidates = (_candidate(e, str(numbers.get(e.bundle.digest, ""))) for e in newest_first)
    chosen, trace = resolve(host, candidates, objection, known)
    for at, error in unreadable.items():
        digest = vendored_digest(at.name) or at.name
        trace += (Verdict(Candidate(digest, "", Target(), {}, str(at)), error.message),)
    trace = trace or _other_recipes(cache, wanted)
    for verdict in trace or ["no bundle"]:
        log.debug("%s for %s in the cache: %s", wanted.name, host.arch, verdict)
    entry = entries[chosen.where] if chosen else None
    if entry and wanted.sources:
        entry = entry._replace(roots=wanted.sources.roots)
    return Lookup(entry, trace, tuple(damaged))


def known_yanks(cache: Cache, wanted: Wanted) -> list["Yank"]:
    """Return the remembered yanks of the operator's registries, and of the module's own."""
    return [yank for name in wanted.filed_as for yank in index_state.yanks(cache, name)]


def yank_of(sources: Sources, host: Host, yanks: Collection["Yank"]) -> "Yank | None":
    """Return the yank that covers these sources, if any. A build would repeat its bug."""
    for yank in yanks:
        withdrawn = (item.files for item in yank.sources if item.key == sources.key)
        if yank.covers(host.arch) and not all(map(sources.changed_files, withdrawn)):
            return yank
    return None


def rejection_reason(
    bundle: Bundle, wanted: Wanted, host: Host, yanks: Collection["Yank"], locked: bool
) -> str | None:
    """Return why a bundle that runs on `host` is unusable: its sources, a symbol or a yank."""
    if bundle.name != wanted.name:
        return f"is a bundle of {bundle.name}"
    if sources := wanted.sources:
        if bundle.key != sources.key:
            return summarise(recipe_differences(bundle.recipe, sources.recipe)) or "another recipe"
        if differences := sources.differences(bundle.inputs):
            return summarise(differences)
        if reason := _other_arch(bundle, sources.manifest, host):
            return reason
    elif wanted.is_newest and not bundle.is_app:
        return "is not an APP, so it must be named with its version"
    elif reason := _other_package(bundle, host):
        return reason
    if reason := missing_symbols(bundle):
        return reason
    for yank in yanks:
        if yank.hides(bundle, host.arch):
            if not locked:
                return str(yank)
            log.warn_once(f"{wanted.name}: {yank}; the lock file overrides that")
    return None


def missing_symbols(bundle: Bundle) -> str | None:
    """Return a reason if this machine's CUDA runtime lacks a symbol that `bundle` takes from it."""
    for soname, taken in bundle.symbols.items():
        from kernelpkg.host.libraries import lacking  # most hits do not need it

        if found := lacking(soname, taken):
            path, symbols = found
            return (
                f"needs {symbols} from the CUDA {bundle.target.cuda} runtime, "
                f"and this host's CUDA runtime, {path}, is older"
            )
    return None


def _other_arch(bundle: Bundle, manifest: Manifest, host: Host) -> str | None:
    """Return a reason if a tool asked for one arch, and `bundle` was compiled for another.

    The same sources give other code for 9.0 than for 9.0a, and both run on this GPU.
    """
    asked = [arch for arch in manifest.archs if manifest.any_arch and arch.runs_on(host.arch)]
    if asked and bundle.target.arch not in asked:
        return f"was built for {bundle.target.arch}, and {asked[0]} is asked for"
    return None


def _other_package(bundle: Bundle, host: Host) -> str | None:
    """Return a reason if a linked package's library differs here, and no requirement covers that.

    Bundles of early releases name such a library only among their inputs.
    """
    if not bundle.libraries or any(n.startswith(("package:", "file:")) for n in bundle.requires):
        return None
    for ref, digest in bundle.inputs.files.items():
        if ".so" in ref and any(n.startswith(os.path.basename(ref)) for n in bundle.libraries):
            root, rest = refs.split(ref)
            found = host.fact(f"file:{root}/{rest}") if root not in (None, "tvm_ffi") else None
            if found and not digest.startswith(found):
                return f"was linked to another {ref} than this host has"
    return None


def pinned(wanted: Wanted, pins: Pins) -> dict[str, str] | None:
    """Return {digest: key} for the module's bundles in the lock file, or None with no lock file."""
    if pins is None:
        return None
    own = [pin for pin in pins if pin.name == wanted.name]
    if not own:
        hint = suggest(wanted.name, {pin.name for pin in pins}) or RELOCK
        raise MissError(f"the lock file does not cover {wanted.name}", hint)
    if wanted.sources is None:
        label, labels = f"{wanted.name}=={wanted.version}", {f"{p.name}=={p.version}" for p in own}
        if label not in labels:
            hint = suggest(label, labels) or RELOCK
            raise MissError(f"the lock file does not cover {label}", hint)
        own = [pin for pin in own if pin.version == wanted.version]
    elif wanted.sources.key not in {pin.key for pin in own}:
        raise MissError(
            f"the lock file covers {wanted.name}=={own[0].version}, and not these sources of it: "
            "a source, flag, patch or signature differs",
            RELOCK,
        )
    return {pin.digest: pin.key for pin in own}


def _labelled(cache: Cache, wanted: Wanted) -> tuple[dict[str, str], dict[str, int]]:
    """Return {digest: key} for the bundles with the wanted label, and an APP's version numbers."""
    from kernelpkg.cache import labels  # most hits do not need it

    if wanted.is_newest:
        found = labels.numbered(cache, wanted.name)
        return {d: item.key for d, item in found.items()}, {d: i.number for d, i in found.items()}
    label = labels.read_label(cache, wanted.name, wanted.version)
    return {digest: item.key for digest, item in label.items()}, {}


def _folders(cache: Cache, name: str, keys: Collection[str]) -> list[Path]:
    parents = (top / key for top in cache.folders_of("bundles", name) for key in keys)
    return [parent / entry for parent in parents for entry in list_folder(parent)]


def _open_all(folders: list[Path]) -> tuple[dict[str, Entry], dict[Path, FormatError]]:
    entries, unreadable = {}, {}
    for folder in folders:
        try:
            entries[str(folder)] = open_entry(folder)
        except FormatError as error:
            unreadable[folder] = error
    return entries, unreadable


def _candidate(entry: Entry, version: str = "") -> Candidate:
    bundle, where = entry.bundle, str(entry.path)
    return Candidate(bundle.digest, bundle.kind, bundle.target, bundle.requires, where, version)


def _other_recipes(cache: Cache, wanted: Wanted) -> tuple[Verdict, ...]:
    """Explain a miss by how the module's latest cached builds differ from its sources."""
    if (sources := wanted.sources) is None:
        return ()
    tops = [top for name in wanted.filed_as for top in cache.folders_of("bundles", name)]
    keys = sorted((top / key for top in tops for key in list_folder(top)), key=_age)
    samples = [key / entry for key in keys[:_OTHER_RECIPES] for entry in list_folder(key)[:1]]
    return tuple(
        Verdict(_candidate(entry), summarise(differences))
        for entry in _open_all(samples)[0].values()
        if (differences := recipe_differences(entry.bundle.recipe, sources.recipe))
    )


def _age(folder: Path) -> float:
    try:
        return -os.stat(folder).st_mtime
    except OSError:
        return 0
