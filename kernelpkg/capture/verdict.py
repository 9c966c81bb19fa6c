"""Decide whether a start was warm."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture import keys
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.child import Ending
from kernelpkg.capture.evidence import Evidence, Work
from kernelpkg.capture.folder import Folder
from kernelpkg.runtime.journal import Event

UNSEEN = "other machines, and compilers inside a process that leave no file, such as NVRTC"
UNOBSERVED = "the command could not be observed"


class Usage(NamedTuple):
    """What became of one cache. Counts are of entries."""

    adapter: CacheAdapter
    seeded: int
    served: int | None  # None where the file system does not show reads
    hits: int | None  # by the tool's own count, if it has one
    added: list[str]
    moved_to: list[Path]  # folders that the command chose for itself, and added to
    differences: list[str]  # between the tool's own key and the recording's, if it missed
    unlike_bundle: list[Path]  # entries that were there already, with other content


class Report(NamedTuple):
    ending: Ending
    caches: list[Usage]
    modules: Sequence[Event]
    work: list[Work]
    unused: Mapping[str, str]  # why each module that was named and not used was not
    unseen: list[str]
    turned_off: Mapping[str, str]  # by a recorded tool that the engine did without: why
    was_observed: bool = True  # if not, there is no evidence for any verdict

    @property
    def cold(self) -> list[str]:
        """The tools and modules that were not warm."""
        modules = (event.name for event in self.modules if event.outcome != "served")
        return list(dict.fromkeys([*(item.tool for item in self.work), *modules, *self.turned_off]))

    @property
    def is_warm(self) -> bool:
        return self.was_observed and not self.cold and not self.ending.failed

    @property
    def verdict(self) -> str:
        """The verdict, in one line."""
        causes = [f"the command failed with status {self.ending.status}"] * self.ending.failed
        causes += [some(self.cold)] * bool(self.cold)
        causes += [UNOBSERVED] * (not self.was_observed)
        if causes:
            return f"not warm: {'; '.join(causes)}"
        return "warm: nothing was compiled, tuned or fetched"


def some(names: Sequence[str], most: int = 5) -> str:
    """Return the first few distinct names, and how many more there are."""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def judge(
    folders: Mapping[str, Sequence[Folder]],
    evidence: Evidence,
    recorded_keys: Mapping[str, list[keys.Key]],
) -> tuple[list[Usage], list[Work]]:
    """Return the usage of each cache that took part, and all the work that was done.

    A new file is evidence of work unless the tool counts its own misses: on a hit, Inductor
    unpacks kernels into its own cache and into Triton's.
    """
    caches, work = [], list(evidence.work)
    for name, own in folders.items():
        adapter = own[0].adapter
        was_seen = any(item.tool == name for item in evidence.work)
        added = {f.path: _added(f) for f in own if was_seen or name not in evidence.hits}
        entries = sorted(set().union(*added.values()))
        if not was_seen:
            work += (
                Work(name, adapter.verb, e, None, covered=bool(adapter.files)) for e in entries
            )
        seeded = set().union(*(folder.seeded for folder in own))
        read = set().union(*(folder.read() for folder in own if folder.shows_reads))
        differences = keys.differences(evidence.keys.get(name, []), recorded_keys.get(name, []))
        usage = Usage(
            adapter,
            len(seeded),
            len(read - set(entries)) if not seeded or any(f.shows_reads for f in own) else None,
            evidence.hits.get(name),
            entries,
            [path for path in added if added[path] and path != own[0].path],
            differences if was_seen or entries else [],
            [folder.path / entry for folder in own for entry in folder.unlike_bundle],
        )
        if seeded or entries or was_seen or usage.hits or usage.unlike_bundle:
            caches.append(usage)
    return caches, work


def _added(folder: Folder) -> set[str]:
    adapter = folder.adapter
    return set(map(adapter.entry_of, filter(adapter.shows_work, folder.written())))
