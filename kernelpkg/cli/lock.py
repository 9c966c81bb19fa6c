from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kernelpkg import writable
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import InputError
from kernelpkg.files import write_atomically, writing_to
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.arch import Arch, parse_archs
from kernelpkg.model.limits import LOCK_FILE_BYTES, MIB
from kernelpkg.model.lockfile import Pin, format_lock
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.releases import pins_of, shipped_pins
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import Spec, find_all
from kernelpkg.supply.apps import is_known, shipped_in


@click.command("lock")
@options.modules
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The file.")
@options.registry
@options.only_archs
@options.only_cpus
@options.as_json
def command(
    modules: Many, output: Path, archs: Many, cpus: Many, as_json: bool, **flags: Any
) -> None:
    """Pin the published and vendored bundles of modules, for every target.

    Of an APP, it pins the newest version for each kind of host, with its modules.

    \b
    Example:
      kernelpkg lock topk==1.0.0 ./my_kernels --registry ./registry -o kernelpkg.lock
    """
    settings = load_settings(**flags)
    writable.check_file(output)
    specs, gpus = find_all(modules, None, lambda name: is_known(name, settings)), parse_archs(archs)
    downloader = Downloader(Cache(settings), settings, pins=None)
    own = list(filter(shipped.is_shipped, specs))
    members = (m for spec in specs if spec not in own for m in _members(spec, gpus, settings))
    pins = [pin for member in members for pin in pins_of(*member, downloader, cpus)]
    pins += (pin for spec in own for pin in shipped_pins(spec, gpus, downloader, cpus))
    in_apps = []
    for spec, its_gpus in [item for pin in pins for item in _shipped_with(pin, downloader)]:
        pins += shipped_pins(spec, its_gpus, downloader)
        in_apps.append(spec)
    pins = list(dict.fromkeys(pins))
    data = format_lock(pins) + shipped.format_table(own, in_apps, output.absolute())
    if len(data) > LOCK_FILE_BYTES:
        message = f"the lock file would be larger than the limit of {LOCK_FILE_BYTES // MIB} MiB"
        raise InputError(message, "lock fewer modules, or narrow it with --arch")
    with writing_to(output):
        write_atomically(output.absolute(), data)
    rows = ((pin.name, pin.version, pin.target, pin.digest[:12]) for pin in pins)
    print_table(("module", "version", "target", "bundle"), rows)
    finish({"bundles": [pin._asdict() for pin in pins]}, as_json)


def _shipped_with(pin: Pin, downloader: Downloader) -> list[tuple[Spec, list[Arch]]]:
    """Return the modules of an APP's version that only their manifests describe, with its GPU."""
    offer = downloader.app_version(pin)
    if not (offer and any(f"{shipped.MARK}/" in name for name in offer.bundle.files)):
        return []
    version, _ = downloader.fetch(offer, offer.bundle.parts, lambda _size: None)
    gpus = [pin.target.arch] if pin.target.arch else []
    return [(spec, gpus) for spec in find_all(shipped_in(version))]


def _members(
    spec: Spec, gpus: Sequence[Arch], settings: Settings
) -> list[tuple[Spec, Sequence[Arch]]]:
    """Return each module with the GPUs to pin it for. A set needs some: by default, this host's."""
    if not spec.is_set:
        return [(spec, gpus)]
    archs = gpus or [host.arch for host in find_hosts(settings)]
    return [(member, [arch]) for arch in archs for member in spec.members(arch, settings.cuda)]
