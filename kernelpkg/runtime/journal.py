"""What FlashInfer asked for in a command and in all of its child processes.

A journal is a folder that they share. None of them needs a lock:

    events/ID.json          a module's name, and what became of it
    manifests/ID/           its manifest and its own files, if this folder is there to take them
    misses/NAME             why `kernelpkg.get()` did not find a module ready
    unserved                written by a Python that could not import kernelpkg
"""

import itertools
import os
import re
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.files import (
    list_folder,
    make_folder,
    read_bounded,
    unique_name,
    write_atomically,
    writing_to,
)
from kernelpkg.model import codec, limits, refs, user_toml
from kernelpkg.model.codec import Json
from kernelpkg.model.manifest import FILE_NAME, Manifest, parse_manifest
from kernelpkg.model.names import slug, unslug
from kernelpkg.runtime.acquire import MISSES
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources

EventKind = Literal["served", "compiled", "missed", "not covered", "failed"]

_HEADER = "# Written by `kernelpkg record`."
_STARTUP = Path(__file__).parents[1] / "startup"


class Event(NamedTuple):
    name: str
    outcome: EventKind
    reason: str = ""


def environment(journal: Path, record: bool = False) -> dict[str, str]:
    """Variables that turn the hook on in a command, and make it write to `journal`."""
    if record:
        make_folder(journal / "manifests")
    return hook_environment() | {"KERNELPKG_JOURNAL": str(journal.absolute())}


def hook_environment() -> dict[str, str]:
    """Variables that turn the hook on in any Python, whether or not it has `kernelpkg.pth`."""
    path = dict.fromkeys([str(_STARTUP), *filter(None, os.getenv("PYTHONPATH", "").split(":"))])
    return {"KERNELPKG_FLASHINFER": "1", "PYTHONPATH": os.pathsep.join(path)}


def note(settings: Settings, name: str, outcome: EventKind, reason: str = "") -> None:
    if settings.journal and settings.journal.is_dir():  # a daemon may outlive its command
        data = codec.encode(Event(name, outcome, reason)._asdict())
        try:
            write_atomically(settings.journal / "events" / f"{codec.sha256(data)}.json", data)
        except OSError as error:
            log.warn(f"cannot note {name} in {settings.journal}: {error.strerror}")


def keep_manifest(settings: Settings, sources: Sources) -> None:
    if not (settings.journal and (settings.journal / "manifests").is_dir()):
        return
    manifest = sources.manifest
    own = sources.roots.get(refs.OWN)
    identity = codec.digest_of([manifest.name, sources.key, own and os.path.basename(own)])
    folder = settings.journal / "manifests" / "+".join([identity, *map(str, manifest.archs)])[:200]
    if not folder.exists():
        draft = settings.journal / unique_name()
        with writing_to(settings.journal):
            if own:
                shutil.copytree(own, draft, ignore=shutil.ignore_patterns(".*.tmp"))
            write_atomically(draft / FILE_NAME, _format(manifest))
            with suppress(OSError):  # another rank was first
                draft.rename(folder)


def read(journal: Path) -> list[Event]:
    """A module that one rank compiled is not also listed as served to the others."""

    def parse(document: Json) -> Event:
        return Event(document["name"], document["outcome"], document["reason"])

    events = [
        codec.decode(read_bounded(path, limits.MIB), str(path), parse)
        for path in journal.glob("events/*.json")
    ]
    with suppress(FileNotFoundError):
        events.append(Event("flashinfer", "not covered", (journal / "unserved").read_text()))
    hooked = {event.name for event in events}  # the hook waits, and knows what became of a miss
    for path in journal.glob(f"{MISSES}/*"):
        if (name := unslug(path.name)) not in hooked:
            events.append(Event(name, "missed", path.read_text()))
    cold = {event.name for event in events if event.outcome != "served"}
    return sorted(e for e in events if e.outcome != "served" or e.name not in cold)


def write_manifests(journal: Path, out: Path) -> dict[str, Path]:
    """Give each recorded module a folder in `out`, in place of any that an earlier run wrote."""
    recorded: dict[str, tuple[Manifest, Path]] = {}
    for entry in list_folder(journal / "manifests"):
        folder = journal / "manifests" / entry
        manifest = parse_manifest(user_toml.parse_toml((folder / FILE_NAME).read_bytes()))
        identity = entry.partition("+")[0]
        archs = {*manifest.archs, *(recorded[identity][0].archs if identity in recorded else ())}
        recorded[identity] = manifest._replace(archs=tuple(sorted(archs))), folder
    uses = Counter(manifest.name for manifest, _ in recorded.values())
    written = {}
    with writing_to(out):
        stale = [p for n in uses for p in (*out.glob(slug(n)), *out.glob(f"{slug(n)}+*"))]
        for folder in itertools.filterfalse(_is_recording, stale):
            raise InputError(f"{folder} is in the way, and is not a recording", "choose another -o")
        for folder in stale:
            shutil.rmtree(folder)
        for identity, (manifest, folder) in recorded.items():
            name = slug(manifest.name) + (f"+{identity[:8]}" if uses[manifest.name] > 1 else "")
            shutil.copytree(folder, out / name, dirs_exist_ok=True)
            write_atomically(out / name / FILE_NAME, _format(manifest))
            written[name] = out / name / FILE_NAME
    return dict(sorted(written.items()))


def _is_recording(folder: Path) -> bool:
    """One that has been given patches holds somebody's work."""
    try:
        text = (folder / FILE_NAME).read_text(errors="replace")
    except OSError:
        return False
    return text.startswith(_HEADER) and not re.search(r"^\s*patches\s*=", text, re.M)


def _format(manifest: Manifest) -> bytes:
    import tomli_w  # a server that is not being recorded never needs it

    header = f"{_HEADER} Build it with FlashInfer {manifest.version}.\n"
    return (header + tomli_w.dumps(manifest.to_table())).encode()
