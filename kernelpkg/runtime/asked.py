"""Keep the modules that a command asks `kernelpkg.get()` for, so that a recording can hold them.

Each has a folder in the journal, for one install path and one GPU:

    asked/ID/module.json     its label, the host, its bundle's folder, and any manifest and roots
    asked/ID/files/PATH      if they are small: a copy of its own files, in case they are removed
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache.entry import Entry, open_entry
from kernelpkg.errors import FormatError, InputError, KernelpkgError
from kernelpkg.files import unique_name, write_atomically
from kernelpkg.model import codec, refs
from kernelpkg.model.arch import Arch, parse_arch, parse_cuda
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted
from kernelpkg.sources.local import Sources, bind
from kernelpkg.sources.snapshot import own_inputs

_TOP, _MODULE, _FILES = "asked", "module.json", "files"
_MOST_FILES, _MOST_BYTES = 200, 4 << 20  # that `get()` spends its caller's time on copying


class Asked(NamedTuple):
    """One module as one process had it, with the settings that it was asked for under."""

    wanted: Wanted
    arch: Arch
    settings: Settings
    entry: Entry | None


def keep(settings: Settings, wanted: Wanted, host: Host, entry: Entry | None) -> None:
    """Keep a module in a journal that takes manifests. Call it again when the module is ready."""
    assert settings.journal
    sources = wanted.sources
    try:
        if sources is None or sources.vendored:
            _write(settings.journal / _TOP, sources, _describe(wanted, host, entry, settings))
        else:  # a JIT's module, which is kept as its hook keeps it
            journal.keep_manifest(settings, sources, entry.bundle.inputs if entry else None)
            if entry:
                journal.keep_bundle(settings, entry, wanted.version)
    except (OSError, KernelpkgError) as error:  # the command must go on
        why = f"it cannot be copied: {getattr(error, 'message', error)}"
        journal.note(settings, journal.Event(wanted.name, "not covered", why))


def read(work: Path, settings: Settings) -> list[Asked]:
    """Return the modules that a journal has kept. Warn of any whose files are lost."""
    paths = sorted(work.glob(f"{_TOP}/*/{_MODULE}"))
    found = (_parse(codec.decode(p.read_bytes(), str(p), dict), p.parent, settings) for p in paths)
    return list(filter(None, found))


def _describe(wanted: Wanted, host: Host, entry: Entry | None, settings: Settings) -> Json:
    document: Json = {
        "name": wanted.name,
        "version": wanted.version,
        "entry": entry and str(entry.path),
        "arch": str(host.arch),
        "cuda": host.cuda and str(host.cuda),
        "offline": settings.offline,
        "on_miss": settings.on_miss,
        "lock": settings.lock and str(settings.lock),
    }
    if sources := wanted.sources:
        document["sources"] = {
            "table": sources.manifest.to_table(),
            "key": sources.key,
            "roots": dict(sources.roots),
            "vendored": sources.vendored,
        }
    return document


def _write(top: Path, sources: Sources | None, document: Json) -> None:
    if (folder := top / codec.digest_of(document)[:32]).exists():
        return
    draft = top.parent / unique_name()
    write_atomically(draft / _MODULE, codec.encode(document))
    try:
        for path in _inputs_if_small(sources) if sources else ():
            os.makedirs(os.path.dirname(copy := f"{draft}/{_FILES}{path}"), exist_ok=True)
            shutil.copyfile(path, copy)
    except OSError:  # as on a full disk; the originals will do
        shutil.rmtree(draft / _FILES, ignore_errors=True)
    top.mkdir(exist_ok=True)
    with suppress(OSError):  # another rank was first
        draft.rename(folder)


def _inputs_if_small(sources: Sources) -> list[str]:
    paths, size = [], 0
    for path in own_inputs(sources):
        paths.append(path)
        size += os.path.getsize(path)
        if len(paths) > _MOST_FILES or size > _MOST_BYTES:
            return []
    return paths


def _parse(document: Json, folder: Path, settings: Settings) -> Asked | None:
    entry = None
    with suppress(FormatError):  # gc has removed it
        entry = open_entry(Path(document["entry"])) if document["entry"] else None
    name, sources = document["name"], None
    if "sources" in document and not (sources := _unchanged(document["sources"], folder, entry)):
        log.warn_once(f"the recording lacks {name}, whose files changed after it was asked for")
        return None
    arch = parse_arch(document["arch"])
    settings = settings._replace(
        arch=(arch,),
        cuda=codec.optional(document, "cuda", parse_cuda),
        offline=document["offline"],
        on_miss=document["on_miss"],
        lock=codec.optional(document, "lock", Path),
    )
    return Asked(Wanted(name, document["version"], sources), arch, settings, entry)


def _unchanged(document: Json, folder: Path, entry: Entry | None) -> Sources | None:
    """Return the sources that were asked for: the originals, or else the journal's copy."""
    own = document["roots"][refs.OWN]
    sources = _sources_at(own, document)
    if sources and not (entry and sources.differences(entry.bundle.inputs)):
        return sources
    return _sources_at(f"{folder}/{_FILES}{own}", document) if (folder / _FILES).is_dir() else None


def _sources_at(own: str, document: Json) -> Sources | None:
    """Return the module with `own` as its folder, if that holds the sources that were asked for."""
    roots = document["roots"] | {refs.OWN: own}
    with suppress(InputError):
        sources = bind(parse_manifest(document["table"]), roots, document["vendored"])
        return sources if sources.key == document["key"] else None
    return None
