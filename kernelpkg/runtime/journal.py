"""Which modules a command and its child processes asked for, and what became of each.

A journal is a folder that they share with `record` or `run`. None of them needs a lock:

    events/ID.json          a module's name, and what became of it
    manifests/ID/           its manifest and its own files, if this folder is there to take them
    bundles/DIGEST          with a manifest: the folder of a bundle that was served, and its label
    recording               is there under `record`, where no tool may use what it had before
    misses/NAME             a module's name, and why `kernelpkg.get()` did not find it ready
    hits/NAME               the name of a module that `kernelpkg.get()` found ready
    asked/                  with manifests: the modules of `kernelpkg.get()`; see `asked.py`
    waiting/PID-ID          is there while that process waits for a module's download or build
    unserved                written by a Python that could not import kernelpkg
"""

import os
import shutil
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.files import (
    list_folder,
    make_folder,
    marking,
    read_bounded,
    unique_name,
    write_atomically,
    writing_to,
)
from kernelpkg.model import codec, limits, refs
from kernelpkg.model.codec import Json
from kernelpkg.model.identity import Inputs
from kernelpkg.model.manifest import Manifest, parse_manifest
from kernelpkg.runtime.acquire import HITS, MISSES
from kernelpkg.settings import Settings
from kernelpkg.sources import recorded
from kernelpkg.sources.local import Sources

EventKind = Literal["served", "compiled", "missed", "not covered", "failed"]

FROM_WHEEL = "from flashinfer-jit-cache"  # the reason of a module that was served, but by no bundle

_STARTUP = Path(__file__).parents[1] / "startup"
_MANIFEST, _FILES = "manifest.json", "files"


class Event(NamedTuple):
    name: str
    outcome: EventKind
    reason: str = ""
    seconds: float = 0.0  # how long a process waited for it to be compiled


def environment(journal: Path, record: bool = False, keep: bool = False) -> dict[str, str]:
    """Return the variables that make a command write to `journal`, and the hook's.

    With `record` or `keep`, the journal takes the manifests of the modules that are asked for.
    """
    if record or keep:
        make_folder(journal / "manifests")
    if record:
        (journal / "recording").touch()
    return hook_variables() | {"KERNELPKG_JOURNAL": str(journal.absolute())}


def hook_variables() -> dict[str, str]:
    """Return the variables that turn the hook on, unless the user has set KERNELPKG_FLASHINFER."""
    variables = hook_environment()
    if os.environ.get("KERNELPKG_FLASHINFER", "").strip():
        del variables["KERNELPKG_FLASHINFER"]
    return variables


def hook_environment() -> dict[str, str]:
    """Return the variables that turn the hook on in any Python, with or without kernelpkg.pth."""
    path = dict.fromkeys([str(_STARTUP), *filter(None, os.getenv("PYTHONPATH", "").split(":"))])
    return {"KERNELPKG_FLASHINFER": "1", "PYTHONPATH": os.pathsep.join(path)}


def is_recording(settings: Settings) -> bool:
    """Return True in a process that `record` started."""
    return bool(settings.journal and (settings.journal / "recording").exists())


def keeps_manifests(journal: Path) -> bool:
    return (journal / "manifests").is_dir()


def note(settings: Settings, event: Event) -> None:
    """Add an event to the journal, if there is one."""
    if settings.journal and settings.journal.is_dir():  # a daemon may outlive its command
        data = codec.encode(event._asdict())
        try:
            write_atomically(settings.journal / "events" / f"{codec.sha256(data)}.json", data)
        except OSError as error:
            log.warn(f"cannot note {event.name} in {settings.journal}: {error.strerror}")


def waiting(settings: Settings) -> AbstractContextManager[None]:
    """Show in the journal, if there is one, that this process is waiting for a module."""
    if not settings.journal:
        return nullcontext()
    with suppress(OSError):
        (settings.journal / "waiting").mkdir(exist_ok=True)
    return marking(settings.journal / "waiting" / f"{os.getpid()}-{unique_name()}")


def is_waiting(journal: Path) -> bool:
    """Return True if a living process is waiting for a module."""
    pids = (name.partition("-")[0] for name in list_folder(journal / "waiting"))
    return any(os.path.exists(f"/proc/{pid}") for pid in pids)


def keep_manifest(settings: Settings, sources: Sources, inputs: Inputs | None = None) -> None:
    """For a recording, keep a module's manifest and own files, and the `inputs` of its build."""
    if not (settings.journal and keeps_manifests(settings.journal)):
        return
    manifest, own = sources.manifest, sources.roots[refs.OWN]
    identity = codec.digest_of([manifest.name, sources.key, os.path.basename(own)])
    folder = settings.journal / "manifests" / "+".join([identity, *map(str, manifest.archs)])[:200]
    with writing_to(settings.journal):
        if not folder.exists():
            draft = settings.journal / unique_name()
            shutil.copytree(own, draft / _FILES, ignore=shutil.ignore_patterns(".*.tmp"))
            write_atomically(draft / _MANIFEST, codec.encode({"table": manifest.to_table()}))
            with suppress(OSError):  # another rank was first
                draft.rename(folder)
        if inputs:
            data = recorded.encode_inputs(manifest, inputs)
            write_atomically(folder / _FILES / recorded.FILE_NAME, data)


def keep_bundle(settings: Settings, entry: Entry, label: str) -> None:
    """For a recording, note a bundle that was served, so that it can be published as it is."""
    if settings.journal and keeps_manifests(settings.journal):
        data = codec.encode({"name": entry.bundle.name, "path": str(entry.path), "label": label})
        with writing_to(settings.journal):
            write_atomically(settings.journal / "bundles" / entry.bundle.digest, data)


def recorded_bundles(journal: Path, name: str) -> dict[Path, str]:
    """Return the label of each bundle that was served for a module, by its folder."""
    notes = (codec.decode(p.read_bytes(), p.name, dict) for p in journal.glob("bundles/[!.]*"))
    return {Path(note["path"]): note["label"] for note in notes if note["name"] == name}


def read(journal: Path) -> list[Event]:
    """Return the events. A module that one rank compiled is not listed as served to the others."""

    def parse(document: Json) -> Event:
        return Event(*(document[field] for field in Event._fields))

    events = [
        codec.decode(read_bounded(path, limits.MIB), str(path), parse)
        for path in journal.glob("events/*.json")
    ]
    with suppress(FileNotFoundError):
        events.append(Event("flashinfer", "not covered", (journal / "unserved").read_text()))
    hooked = {event.name for event in events}  # the hook waits, and knows what became of a miss
    for path in (*journal.glob(f"{MISSES}/*"), *journal.glob(f"{HITS}/*")):
        name, _, why = path.read_text().partition("\n")
        if (name := name or path.name) not in hooked:  # it is empty if its writer was killed
            events.append(Event(name, "served" if path.parent.name == HITS else "missed", why))
    cold = {event.name for event in events if event.outcome != "served"}
    longest = {e[:3]: e for e in sorted(events) if e.outcome != "served" or e.name not in cold}
    return list(longest.values())


def recorded_modules(journal: Path) -> dict[str, dict[str, tuple[Manifest, Path]]]:
    """Return each kept module's variants: by their identities, a manifest and a folder of files.

    A variant that several kinds of GPU asked for lists all of their archs.
    """
    modules: dict[str, dict[str, tuple[Manifest, Path]]] = {}
    for entry in list_folder(journal / "manifests"):
        folder = journal / "manifests" / entry
        data = (folder / _MANIFEST).read_bytes()
        manifest = codec.decode(data, entry, lambda document: parse_manifest(document["table"]))
        variants, identity = modules.setdefault(manifest.name, {}), entry.partition("+")[0]
        archs = {*manifest.archs, *(variants[identity][0].archs if identity in variants else ())}
        variants[identity] = manifest._replace(archs=tuple(sorted(archs))), folder / _FILES
    return dict(sorted(modules.items()))
