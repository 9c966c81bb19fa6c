"""Gather what a command did from its observers, its processes and its caches' folders."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.keys import Key
from kernelpkg.capture.processes import Sighting
from kernelpkg.capture.session import Session
from kernelpkg.model.codec import Json
from kernelpkg.startup._kernelpkg.compilers import Compile
from kernelpkg.startup._kernelpkg.observer import OBSERVED

_GO_BETWEENS = ("sh", "bash", "dash", "ccache", "sccache")


class Work(NamedTuple):
    """Something that was compiled, tuned or fetched."""

    tool: str  # a cache's name, or a compiler's if no cache is known for it
    verb: str
    what: str
    seconds: float | None  # None if it is known only from a new file
    caller: str = ""
    covered: bool = True  # a recording would spare a later start this work


class Evidence(NamedTuple):
    """The mappings are by the name of a cache."""

    work: list[Work]
    hits: Mapping[str, int]  # for the tools whose own hits and misses were counted
    keys: Mapping[str, list[Key]]
    used: Mapping[str, set[str]]  # the paths of files that were loaded
    unhooked: list[str]  # why each hook that did not fit its tool did not
    assignments: list[str]  # the variables that Python processes set, as NAME=value
    turned_off: Mapping[str, str]  # by a recorded tool that the engine did without: why
    is_working: bool  # a process is in the middle of a timed piece of work


def gather(session: Session, sightings: Mapping[int, Sighting]) -> Evidence:
    """Read the journal of a command."""
    events: defaultdict[str, list[Json]] = defaultdict(list)
    for event in _read_events(session.work):
        events[event["kind"]].append(event)
    timed = {event["id"]: event for event in events["work"]}.values()  # the later note wins
    work = [Work(e["tool"], e["verb"], e["what"], e["seconds"]) for e in timed]
    work += _compiler_runs(session, {e["pid"]: e for e in events["spawn"]}, sightings)
    work += (_in_process(session, e) for e in {e["id"]: e for e in events["compile"]}.values())
    hits = Counter(event["tool"] for event in events["hit"])
    keys: defaultdict[str, list[Key]] = defaultdict(list)
    used: defaultdict[str, set[str]] = defaultdict(set)
    for event in events["key"]:
        if event["key"] not in keys[event["tool"]]:
            keys[event["tool"]].append(event["key"])
    for event in events["used"]:
        used[event["tool"]].add(event["path"])
    return Evidence(
        _summed(work),
        {event["tool"]: hits[event["tool"]] for event in events["counting"]},
        keys,
        used,
        sorted({f"{event['module']} ({event['reason']})" for event in events["unhooked"]}),
        [event["assignment"] for event in events["variable"]],
        {event["tool"]: event["reason"] for event in events["turned off"]},
        any(not e["seconds"] and os.path.exists(f"/proc/{e['process']}/cwd") for e in timed),
    )


def _read_events(journal: Path) -> Iterator[Json]:
    for path in sorted(journal.glob(f"{OBSERVED}/*")):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError):  # its process was killed, or the disk was full
                yield json.loads(line) | {"process": path.name}


def _compiler_runs(
    session: Session, spawns: Mapping[int, Json], sightings: Mapping[int, Sighting]
) -> Iterator[Work]:
    """Yield each compiler's run once, whether Python started it, /proc showed it, or both."""
    missed = {
        pid: Sighting(Compile(*spawn["compile"]), [])
        for pid, spawn in spawns.items()
        if spawn["compile"]
    }
    for pid, sighting in (missed | dict(sightings)).items():
        family = (pid, *(ancestor.pid for ancestor in sighting.ancestors))
        spawn = next((spawns[member] for member in family if member in spawns), None)
        if spawn and (spawn["timed"] or (spawn["compile"] and spawn["pid"] != pid)):
            continue  # it is part of other work
        caller = spawn["caller"] if spawn else _program(sighting)
        compiler, source = sighting.compile
        owner = next((a for a in session.adapters if _owns(a, session, caller, source)), None)
        what = os.path.basename(source) or "a file"
        if owner:
            yield Work(owner.name, "compiled", f"{what} with {compiler}", sighting.seconds)
        else:
            yield Work(compiler, "compiled", what, sighting.seconds, caller, covered=False)


def _in_process(session: Session, event: Json) -> Work:
    """Return a compile that started no process. It belongs to the cache that holds its output."""
    holders = {
        str(folder.path.resolve()): folder.adapter
        for folders in session.folders.values()
        for folder in folders
        if event["output"] and folder.adapter.verb == "compiled"
        if Path(event["output"]).is_relative_to(folder.path.resolve())
    }
    work = Work(event["compiler"], "compiled", event["what"], event["seconds"])
    if owner := holders.get(max(holders, key=len, default="")):
        return work._replace(tool=owner.name, covered=bool(owner.files))
    return work._replace(caller=event["caller"], covered=False)


def _owns(adapter: CacheAdapter, session: Session, caller: str, source: str) -> bool:
    """Return True if a compiler's output goes to this cache."""
    if caller.startswith(tuple(f"{package}." for package in adapter.callers)):
        return True
    is_whole = adapter.files == ".*" and adapter.verb == "compiled"
    return is_whole and any(source.startswith(f"{f.path}/") for f in session.folders[adapter.name])


def _program(sighting: Sighting) -> str:
    """Return the name and script of the program that started a compiler. Options may be secret."""
    lines = [ancestor.argv for ancestor in sighting.ancestors if ancestor.argv]
    direct = [argv for argv in lines if os.path.basename(argv[0]) not in _GO_BETWEENS]
    argv = (direct or lines[-1:] or [["the command line"]])[0]
    return " ".join(os.path.basename(word) for word in argv[:2] if not word.startswith("-"))


def _summed(work: Sequence[Work]) -> list[Work]:
    """Merge the repeats of one piece of work, as on several ranks. The costliest comes first."""
    seconds: defaultdict[Work, float] = defaultdict(float)
    for item in work:
        seconds[item._replace(seconds=None)] += item.seconds or 0
    costliest = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [item._replace(seconds=round(seconds[item], 2)) for item in costliest]
