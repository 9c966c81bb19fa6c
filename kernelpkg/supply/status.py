"""The status of each module on each host."""

from collections.abc import Sequence
from typing import NamedTuple

from kernelpkg.cache.entry import Entry
from kernelpkg.errors import KernelpkgError
from kernelpkg.host.probe import find_hosts, with_cpu
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Spec, Wanted


class ModuleStatus(NamedTuple):
    """One module on one host. `origin` is "vendored", "cache", "registry" or "build"."""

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
        origin = "vendored" if entry.is_vendored else origin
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


def on_each_host(
    specs: Sequence[Spec], settings: Settings, cpu: str | None = None
) -> list[ModuleStatus]:
    """Return an empty status for each module on each of this machine's hosts."""
    hosts, flags = [with_cpu(host, cpu) for host in find_hosts(settings)], _flags_of(settings)
    return [
        ModuleStatus(member.on(host), host)
        for spec in specs
        for host in hosts
        for member in spec._replace(flags=flags).members(host.arch, host.cuda, cpu)
    ]


def _flags_of(settings: Settings) -> tuple[str, ...]:
    """Return the flags that gave these settings, without credentials, for hints to repeat."""
    unflagged = load_settings()
    names = ("registry", "arch", "cuda", "lock")
    given = [n for n in names if getattr(settings, n) not in ((), getattr(unflagged, n))]
    if "registry" in given:
        from kernelpkg.registry.store import redact  # a start from the cache needs no registry

        settings = settings._replace(registry=tuple(map(redact, settings.registry)))
    shown = settings.to_environment()
    return tuple(f"--{name}={shown['KERNELPKG_' + name.upper()]}" for name in given)
