"""Expand the MODULEs of `lock`, `mirror` and `diff` to bundles: sets and APPs stand for many."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.errors import InputError, MissError, RegistryError
from kernelpkg.host.probe import find_hosts
from kernelpkg.model import app
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.lockfile import Pin
from kernelpkg.registry.download import Downloader, Offer
from kernelpkg.registry.pinning import Machines, pins_of
from kernelpkg.settings import Settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import Spec, from_file
from kernelpkg.supply.apps import current_manifests, manifests_of, module_in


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
    """Return the bundles of `specs` for `machines`, and those of the modules of each APP.

    `with_yanked` is for a copy or a comparison, which can do without a library's own modules.
    """

    def pin_all(wants: Sequence[tuple[Spec, Machines]]) -> list[Pin]:
        return [pin for want in wants for pin in pins_of(*want, downloader, with_yanked)]

    pins = pin_all([want for spec in specs for want in _set_members(spec, machines, settings)])
    named, members = {pin.name for pin in pins}, []
    for version in list(filter(None, map(downloader.app_version, pins))):
        listed = list(_app_members(version.bundle))
        pins += pin_all(listed)
        members += [spec for spec, _ in listed]
        for name, manifest, is_current in _shipped_in(version, downloader):
            try:
                spec = from_file(manifest)
                pins += pin_all([(spec, _recorder_of(version.bundle))])
                members.append(spec)
            except (InputError, MissError, RegistryError) as error:
                is_ours = getattr(error, "registry", "") in [r.url for r in downloader.registries]
                if not is_ours and (with_yanked or not is_current):
                    log.warn_once(f"{name} of {version.bundle.name} is left out: {error.message}")
                elif isinstance(error, InputError):
                    raise InputError(error.message, "lock it where the APP runs") from None
                else:
                    raise
    return Selection(list(dict.fromkeys(pins)), [s for s in members if s.name not in named])


def _set_members(spec: Spec, machines: Machines, settings: Settings) -> list[tuple[Spec, Machines]]:
    """Return each module with its machines. A set needs some GPUs: by default, this host's."""
    if not spec.is_set:
        return [(spec, machines)]
    return [
        (member, machines._replace(gpus=[arch]))
        for arch in machines.gpus or [host.arch for host in find_hosts(settings)]
        for member in spec.members(arch, settings.cuda)
    ]


def _recorder_of(version: Bundle) -> Machines:
    """Return the machine that recorded a version of an APP."""
    gpu, cpu = version.target.arch, version.requires.get("cpu")
    return Machines([gpu] if gpu else [], [cpu] if cpu else [])


def _app_members(version: Bundle) -> Iterator[tuple[Spec, Machines]]:
    """Yield the modules that an APP's version lists, each with the machine that recorded it."""
    gpu, own = version.target.arch, _recorder_of(version)
    for pin in app.members(version):
        arch = pin.target.arch  # it may be for a second kind of GPU in that machine
        its = own._replace(gpus=[arch]) if arch and gpu and not arch.runs_on(gpu) else own
        yield Spec(pin.name, pin.version), its


def _shipped_in(version: Offer, downloader: Downloader) -> Iterator[tuple[str, Path, bool]]:
    """Yield each module that its library supplies: its name, its manifest, and if it is current."""
    if any(f"{shipped.MARK}/" in name for name in version.bundle.files):
        entry, _ = downloader.fetch(version, version.bundle.parts, lambda _size: None)
        current = current_manifests(entry)
        for folder, manifest in manifests_of(entry).items():
            if folder.endswith(shipped.MARK):
                yield module_in(folder), manifest, folder in current
