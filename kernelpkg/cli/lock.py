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
from kernelpkg.model.lockfile import format_lock
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.releases import pins_of
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Spec, find_all
from kernelpkg.supply.apps import is_known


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
    """Pin the published bundles of modules, for every target.

    Of an APP, it pins the newest version for each kind of host, with its modules.

    \b
    Example:
      kernelpkg lock topk==1.0.0 ./my_kernels --registry ./registry -o kernelpkg.lock
    """
    settings = load_settings(**flags)
    writable.check_file(output)
    specs, gpus = find_all(modules, None, lambda name: is_known(name, settings)), parse_archs(archs)
    downloader = Downloader(Cache(settings), settings, pins=None)
    members = (member for spec in specs for member in _members(spec, gpus, settings))
    pins = list(
        dict.fromkeys(pin for member in members for pin in pins_of(*member, downloader, cpus))
    )
    if len(data := format_lock(pins)) > LOCK_FILE_BYTES:
        message = f"the lock file would be larger than the limit of {LOCK_FILE_BYTES // MIB} MiB"
        raise InputError(message, "lock fewer modules, or narrow it with --arch")
    with writing_to(output):
        write_atomically(output.absolute(), data)
    rows = ((pin.name, pin.version, pin.target, pin.digest[:12]) for pin in pins)
    print_table(("module", "version", "target", "bundle"), rows)
    finish({"bundles": [pin._asdict() for pin in pins]}, as_json)


def _members(
    spec: Spec, gpus: Sequence[Arch], settings: Settings
) -> list[tuple[Spec, Sequence[Arch]]]:
    """Return each module with the GPUs to pin it for. A set needs some: by default, this host's."""
    if not spec.is_set:
        return [(spec, gpus)]
    archs = gpus or [host.arch for host in find_hosts(settings)]
    return [(member, [arch]) for arch in archs for member in spec.members(arch, settings.cuda)]
