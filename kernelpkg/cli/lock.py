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
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.limits import LOCK_FILE_BYTES, MIB
from kernelpkg.model.lockfile import format_lock
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.pinning import Machines
from kernelpkg.settings import load_settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import find_all
from kernelpkg.supply.apps import is_known
from kernelpkg.supply.selection import select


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
    specs = find_all(modules, None, lambda name: is_known(name, settings))
    downloader = Downloader(Cache(settings), settings, pins=None)
    pins, in_apps = select(specs, Machines(parse_archs(archs), cpus), downloader, settings)
    table = shipped.format_table(filter(shipped.is_shipped, specs), in_apps, output.absolute())
    data = format_lock(pins) + table
    if len(data) > LOCK_FILE_BYTES:
        message = f"the lock file would be larger than the limit of {LOCK_FILE_BYTES // MIB} MiB"
        raise InputError(message, "lock fewer modules, or narrow it with --arch")
    with writing_to(output):
        write_atomically(output.absolute(), data)
    rows = ((pin.name, pin.version, pin.target, pin.digest[:12]) for pin in pins)
    print_table(("module", "version", "target", "bundle"), rows)
    finish({"bundles": [pin._asdict() for pin in pins]}, as_json)
