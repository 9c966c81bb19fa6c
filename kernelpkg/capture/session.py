"""Every cache, for one command: where each is, what it was given, and what the command did."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.adapters.tools import TOOLS, Tool, layout
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.capture.folder import Folder
from kernelpkg.errors import HostError
from kernelpkg.files import list_folder, write_atomically, writing_to
from kernelpkg.host import probe
from kernelpkg.model import codec
from kernelpkg.settings import Settings

_CLOCK_TICK_NS = 20_000_000  # a file's times may lag the clock by this much


class Usage(NamedTuple):
    """Counts are of entries. `served` is None where the file system does not show reads."""

    tool: Tool
    seeded: int
    served: int | None
    added: list[str]
    moved_to: list[Path]  # folders that the command chose for itself, and added to


class Session:
    """A cache that the user has not placed gets a private folder, which lasts for one command.

    So what the command finds there is what the bundles hold, and the report can be trusted.
    """

    def __init__(self, settings: Settings, work: Path, respect_users: bool = True) -> None:
        """`work` is an empty folder, which is also the journal."""
        self.environment: dict[str, str] = {}
        self._settings = settings
        self._work = work
        self._respect_users = respect_users
        self._folders = {t.name: self._place(t) for t in TOOLS if not t.recognised_by}
        self._seeded: dict[str, list[str]] = {tool.name: [] for tool in TOOLS}
        self._shows_reads: set[str] = set()
        self._started = 0

    def seed(self, tool: Tool, entry: Entry) -> None:
        if tool.name not in self._folders:
            self._folders[tool.name] = self._place(tool)
            if self._settings.offline:
                self.environment["FLASHINFER_NO_DOWNLOAD"] = "1"
        files = layout(tool, entry.bundle.files_in(entry.parts))
        folder = self._folders[tool.name]
        self._seeded[tool.name] += folder.seed({k: entry.path / v for k, v in files.items()})

    def restore_tuning(self) -> None:
        """Bring back what earlier commands tuned on these GPUs. Seed after this: it outranks."""
        for folder in self._private_tuning():
            for layer in reversed(Cache(self._settings).layers):
                if (layer / "tuning" / f"+{folder.tool.name}").is_dir():
                    kept = Folder(folder.tool, layer / self._kept_at(folder.tool))
                    folder.seed({name: kept.path / name for name, _ in kept.scan()})

    def keep_tuning(self) -> None:
        cache = Cache(self._settings)
        try:
            for folder in self._private_tuning():
                if names := list(filter(folder.tool.holds, folder.added())):
                    kept = cache.writable / self._kept_at(folder.tool)
                    with writing_to(kept):
                        for name in names:
                            write_atomically(kept / name, (folder.path / name).read_bytes())
        except HostError as error:
            log.warn(f"the tuning results are not kept: {error}")

    def watch(self) -> None:
        """Call it last before the command starts."""
        for name, folder in self._folders.items():
            seeded = self._seeded[name]
            if not folder.tool.is_tuning and not folder.tool.recognised_by and seeded:
                self._shows_reads |= {name} if folder.forget_reads(seeded) else set()
            folder.watch()
            (self._work / "variables" / folder.tool.variable).mkdir(parents=True, exist_ok=True)
        self._started = time.time_ns() - _CLOCK_TICK_NS

    def folders(self, tool: Tool) -> list[Folder]:
        """The tool's folder, and then those that the command pointed it at instead."""
        if (own := self._folders.get(tool.name)) is None:
            return []
        links = self._work / "variables" / tool.variable
        paths = {Path(os.readlink(links / name), tool.within) for name in list_folder(links)}
        others = [Folder(tool, p) for p in sorted(paths) if p.resolve() != own.path.resolve()]
        for folder in others:
            folder.watch(self._started)
        return [own, *others]

    def usage(self) -> list[Usage]:
        """Of each cache that was seeded or added to."""
        found = (self._usage(tool) for tool in TOOLS if tool.name in self._folders)
        return [usage for usage in found if usage.seeded or usage.added]

    def _usage(self, tool: Tool) -> Usage:
        own, *_ = folders = self.folders(tool)
        work = {
            f.path: {tool.entry_of(n) for n in f.added() if tool.shows_work(n)} for f in folders
        }
        seeded = set(self._seeded[tool.name])
        knows = tool.name in self._shows_reads or not seeded
        return Usage(
            tool,
            len(seeded),
            len(seeded & own.read() - work[own.path]) if knows else None,
            sorted(entry for entries in work.values() for entry in entries),
            [path for path, entries in work.items() if entries and path != own.path],
        )

    def _place(self, tool: Tool) -> Folder:
        chosen = os.environ.get(tool.variable) if self._respect_users or tool.home else None
        if not chosen and tool.home and os.access(os.path.expanduser(tool.home), os.W_OK):
            chosen = tool.home
        if not chosen:
            (private := self._work / "caches" / tool.variable).mkdir(parents=True, exist_ok=True)
            chosen = self.environment[tool.variable] = str(private)
            self.environment |= _unless_set(tool.also_sets)
        return Folder(tool, Path(os.path.expanduser(chosen), tool.within).absolute())

    def _private_tuning(self) -> list[Folder]:
        """A tool with markers is ours, and keeps its own results."""
        return [
            folder
            for folder in self._folders.values()
            if folder.tool.is_tuning and not folder.tool.markers
            if folder.tool.variable in self.environment
        ]

    def _kept_at(self, tool: Tool) -> Path:
        try:
            binding = [tool.requirements(host) for host in probe.find_hosts(self._settings)]
        except HostError:
            binding = []
        devices = sorted(gpu.uuid for gpu in probe.visible_gpus())
        return Path("tuning", f"+{tool.name}", codec.digest_of([binding, devices])[:32])


def _unless_set(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if name not in os.environ}
