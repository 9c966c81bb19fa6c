"""Expand the MODULEs of `lock`, `mirror` and `diff` to bundles: sets and APPs stand for many."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelpkg.host.probe import find_hosts
from kernelpkg.model import app
from kernelpkg.model.lockfile import Pin
from kernelpkg.registry.download import Downloader, Offer
from kernelpkg.registry.pinning import Machines, pins_of
from kernelpkg.settings import Settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import Spec, find_all
from kernelpkg.supply.apps import shipped_in


class Selection(NamedTuple):
    pins: list[Pin]
    in_apps: list[Spec]  # the modules that are there only because an APP has them


def select(
    specs: Sequence[Spec],
    machines: Machines,
    downloader: Downloader,
    settings: Settings,
    with_yanked: bool = False,
) -> Selection:
    """Return the bundles of `specs` for `machines`, and those of the modules of each APP."""

    def pin_all(wants: Sequence[tuple[Spec, Machines]]) -> list[Pin]:
        return [pin for want in wants for pin in pins_of(*want, downloader, with_yanked)]

    pins = pin_all([want for spec in specs for want in _set_members(spec, machines, settings)])
    versions = filter(None, map(downloader.app_version, pins))
    members = [want for version in versions for want in _app_members(version, downloader)]
    named = {pin.name for pin in pins}
    in_apps = [spec for spec, _ in members if spec.name not in named]
    return Selection(list(dict.fromkeys(pins + pin_all(members))), in_apps)


def _set_members(spec: Spec, machines: Machines, settings: Settings) -> list[tuple[Spec, Machines]]:
    """Return each module with its machines. A set needs some GPUs: by default, this host's."""
    if not spec.is_set:
        return [(spec, machines)]
    return [
        (member, machines._replace(gpus=[arch]))
        for arch in machines.gpus or [host.arch for host in find_hosts(settings)]
        for member in spec.members(arch, settings.cuda)
    ]


def _app_members(version: Offer, downloader: Downloader) -> Iterator[tuple[Spec, Machines]]:
    """Yield the modules of an APP's version, each with the machine that recorded it."""
    bundle = version.bundle
    gpu, cpu = bundle.target.arch, bundle.requires.get("cpu")
    own = Machines([gpu] if gpu else [], [cpu] if cpu else [])
    for pin in app.members(bundle):
        arch = pin.target.arch  # it may be for a second kind of GPU in that machine
        its = own._replace(gpus=[arch]) if arch and gpu and not arch.runs_on(gpu) else own
        yield Spec(pin.name, pin.version), its
    if any(f"{shipped.MARK}/" in name for name in bundle.files):  # only their manifests name them
        entry, _ = downloader.fetch(version, bundle.parts, lambda _size: None)
        yield from ((spec, own) for spec in find_all(shipped_in(entry)))
