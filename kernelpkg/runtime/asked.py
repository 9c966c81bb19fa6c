"""Keep the modules that a command asks `kernelpkg.get()` for, so that a recording can hold them.

Each has a folder in the journal, for one install path and one GPU:

    asked/ID/module.json     its manifest, its roots, the host, and the folder of its bundle
    asked/ID/files/PATH      if they are small: a copy of its own files, in case they are removed
    asked/ID.label           instead, for `name==version`: that text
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

_TOP, _MODULE, _FILES, _LABEL = "asked", "module.json", "files", ".label"
_MOST_FILES, _MOST_BYTES = 200, 4 << 20  # that `get()` spends its caller's time on copying


class Asked(NamedTuple):
    """One module as one process had it, with the settings that it was asked for under."""

    sources: Sources
    arch: Arch
    settings: Settings
    entry: Entry | None


def keep(settings: Settings, wanted: Wanted, host: Host, entry: Entry | None) -> None:
    """Keep a module in a journal that takes manifests. Call it again when the module is ready."""
    assert settings.journal
    top, sources = settings.journal / _TOP, wanted.sources
    try:
        if sources is None:
            label = f"{wanted.name}=={wanted.version}"
            write_atomically(top / f"{codec.digest_of(label)}{_LABEL}", label.encode())
        elif sources.vendored:
            _keep_sources(top, sources, _describe(sources, host, entry, settings))
        else:  # a JIT's module, which is kept as its hook keeps it
            journal.keep_manifest(settings, sources, entry.bundle.inputs if entry else None)
            if entry:
                journal.keep_bundle(settings, entry, wanted.version)
    except (OSError, KernelpkgError) as error:  # the command must go on
        why = f"it cannot be copied: {getattr(error, 'message', error)}"
        journal.note(settings, journal.Event(wanted.name, "not covered", why))


def read(work: Path, settings: Settings) -> list[Asked]:
    """Return the modules with sources that a journal has kept. Warn of any whose files are lost."""
    paths = sorted(work.glob(f"{_TOP}/*/{_MODULE}"))
    found = (_parse(codec.decode(p.read_bytes(), str(p), dict), p.parent, settings) for p in paths)
    return list(filter(None, found))


def labels(work: Path) -> list[str]:
    """Return each `name==version` that was asked for."""
    return sorted(path.read_text() for path in work.glob(f"{_TOP}/*{_LABEL}"))


def _describe(sources: Sources, host: Host, entry: Entry | None, settings: Settings) -> Json:
    return {
        "table": sources.manifest.to_table(),
        "key": sources.key,
        "roots": dict(sources.roots),
        "vendored": sources.vendored,
        "entry": entry and str(entry.path),
        "arch": str(host.arch),
        "cuda": host.cuda and str(host.cuda),
        "offline": settings.offline,
        "on_miss": settings.on_miss,
        "lock": settings.lock and str(settings.lock),
    }


def _keep_sources(top: Path, sources: Sources, document: Json) -> None:
    if (folder := top / codec.digest_of(document)[:32]).exists():
        return
    draft = top.parent / unique_name()
    write_atomically(draft / _MODULE, codec.encode(document))
    try:
        for path in _inputs_if_small(sources):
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
    sources = _sources_at(document["roots"][refs.OWN], document)
    if sources is None or (entry and sources.differences(entry.bundle.inputs)):
        copy = f"{folder}/{_FILES}{document['roots'][refs.OWN]}"
        sources = _sources_at(copy, document) if (folder / _FILES).is_dir() else None
    if sources is None:
        name = document["table"]["name"]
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
    return Asked(sources, arch, settings, entry)


def _sources_at(own: str, document: Json) -> Sources | None:
    """Return the module with `own` as its folder, if that holds the sources that were asked for."""
    roots = document["roots"] | {refs.OWN: own}
    with suppress(InputError):
        sources = bind(parse_manifest(document["table"]), roots, document["vendored"])
        return sources if sources.key == document["key"] else None
    return None
