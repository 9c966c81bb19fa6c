"""What became of each module on each host."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelpkg.cache.entry import Entry
from kernelpkg.errors import KernelpkgError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.registry.store import redact
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Wanted, find_all, read_pins


class ModuleStatus(NamedTuple):
    """`origin` is "cache", "registry" or "build". In a dry run, a download has no entry."""

    wanted: Wanted
    host: Host
    origin: str | None = None
    bundle: Bundle | None = None
    entry: Entry | None = None
    downloaded: int = 0
    error: KernelpkgError | None = None

    @property
    def state(self) -> str:
        return "ready" if self.entry else "available" if self.bundle else "missing"

    def having(self, entry: Entry, origin: str) -> "ModuleStatus":
        return self._replace(origin=origin, bundle=entry.bundle, entry=entry)

    def to_json(self) -> Json:
        return {
            "name": self.wanted.name,
            "version": self.wanted.version,
            "host": str(self.host.arch),
            "state": self.state,
            "origin": self.origin,
            "target": self.bundle and self.bundle.target,
            "digest": self.bundle and self.bundle.digest,
            "path": self.entry and str(self.entry.path),
            "download_bytes": self.downloaded,
            "reason": self.error and self.error.message,
        }


def wants_of(modules: Sequence[str], settings: Settings) -> list[ModuleStatus]:
    """Each module on each of this machine's hosts, with nothing known of it yet."""
    specs = find_all(modules, read_pins(settings.lock))
    hosts, flags = find_hosts(settings), _flags_of(settings)
    return [ModuleStatus(s._replace(flags=flags).on(host), host) for s in specs for host in hosts]


def _flags_of(settings: Settings) -> tuple[str, ...]:
    """Return the flags that gave these settings, without credentials, for hints to repeat."""
    unflagged = load_settings()
    values: dict[str, Iterable[object]] = {
        "registry": map(redact, settings.registry),
        "arch": settings.arch,
        "cuda": [settings.cuda],
        "lock": [settings.lock],
    }
    given = (name for name in values if getattr(settings, name) != getattr(unflagged, name))
    return tuple(f"--{name}={value}" for name in given for value in values[name])
