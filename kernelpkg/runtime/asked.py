"""Keep the modules that a command asks `kernelpkg.get()` for, so that a recording can hold them.

Each has a folder in the journal, for one install path and one GPU:

    asked/ID/module.json     its manifest, its roots and the host
    asked/ID/files/PATH      a copy of each of its own files that a build may read, by its full path
    asked/ID/entry           the folder of its bundle, once it is ready
    asked/ID.label           instead, for `name==version`: that text
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache.entry import Entry
from kernelpkg.errors import KernelpkgError
from kernelpkg.files import unique_name, write_atomically
from kernelpkg.model import codec, refs
from kernelpkg.model.arch import Arch, Cuda, parse_arch, parse_cuda
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import Manifest, parse_manifest
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted
from kernelpkg.sources.hashing import hash_source
from kernelpkg.sources.local import Sources
from kernelpkg.sources.snapshot import own_inputs

_TOP, _MODULE, _FILES, _ENTRY, _LABEL = "asked", "module.json", "files", "entry", ".label"

_kept: set[Path] = set()  # a program may ask for a module at every call


class Asked(NamedTuple):
    """One module as one process had it. Equal sources have one `identity`, wherever they are."""

    identity: str
    manifest: Manifest
    key: str
    roots: dict[str, str]
    vendored: str
    arch: Arch
    cuda: Cuda | None
    copy: str  # where its own root is among the copied files
    files: Path  # the top of those
    entry: Path | None


def keep(settings: Settings, wanted: Wanted, host: Host, entry: Entry | None) -> None:
    """Keep a module in a journal that takes manifests. Call it again when the module is ready."""
    assert settings.journal
    top, sources = settings.journal / _TOP, wanted.sources
    try:
        if sources is None:
            label = f"{wanted.name}=={wanted.version}"
            write_atomically(top / f"{codec.digest_of(label)}{_LABEL}", label.encode())
        elif sources.vendored:
            _keep_sources(top, sources, host, entry)
        else:  # a JIT's module, which is kept as its hook keeps it
            journal.keep_manifest(settings, sources, entry.bundle.inputs if entry else None)
            if entry:
                journal.keep_bundle(settings, entry, wanted.version)
    except (OSError, KernelpkgError) as error:  # the command must go on
        why = f"it cannot be copied: {getattr(error, 'message', error)}"
        journal.note(settings, journal.Event(wanted.name, "not covered", why))


def read(work: Path) -> list[Asked]:
    """Return the modules with sources that a journal has kept."""
    return [_read(path.parent) for path in sorted(work.glob(f"{_TOP}/*/{_MODULE}"))]


def labels(work: Path) -> list[str]:
    """Return each `name==version` that was asked for."""
    return sorted(path.read_text() for path in work.glob(f"{_TOP}/*{_LABEL}"))


def _keep_sources(top: Path, sources: Sources, host: Host, entry: Entry | None) -> None:
    document = {
        "table": sources.manifest.to_table(),
        "key": sources.key,
        "roots": dict(sources.roots),
        "vendored": sources.vendored,
        "arch": str(host.arch),
        "cuda": host.cuda and str(host.cuda),
    }
    folder = top / codec.digest_of([document, entry and entry.bundle.digest])[:32]
    if folder in _kept:
        return
    if not folder.exists():
        own, draft = sources.roots[refs.OWN], top.parent / unique_name()
        copied = {os.path.relpath(path, own): path for path in own_inputs(sources)}
        digests = {name: hash_source(path) for name, path in copied.items()}
        document["identity"] = codec.digest_of([document["table"], sources.key, digests])
        write_atomically(draft / _MODULE, codec.encode(document))
        for path in copied.values():
            os.makedirs(os.path.dirname(f"{draft}/{_FILES}{path}"), exist_ok=True)
            shutil.copyfile(path, f"{draft}/{_FILES}{path}")
        if entry:
            (draft / _ENTRY).write_bytes(os.fsencode(entry.path))
        top.mkdir(exist_ok=True)
        with suppress(OSError):  # another rank was first
            draft.rename(folder)
    _kept.add(folder)


def _read(folder: Path) -> Asked:
    def parse(document: Json) -> Asked:
        entry = folder / _ENTRY
        return Asked(
            document["identity"],
            parse_manifest(document["table"]),
            document["key"],
            document["roots"],
            document["vendored"],
            parse_arch(document["arch"]),
            codec.optional(document, "cuda", parse_cuda),
            f"{folder}/{_FILES}{document['roots'][refs.OWN]}",
            folder / _FILES,
            Path(os.fsdecode(entry.read_bytes())) if entry.exists() else None,
        )

    return codec.decode((folder / _MODULE).read_bytes(), str(folder), parse)
