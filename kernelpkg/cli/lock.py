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
from kernelpkg.registry.releases import pins_of
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find_all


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

    \b
    Example:
      kernelpkg lock topk==1.0.0 ./my_kernels --registry ./registry -o kernelpkg.lock
    """
    settings = load_settings(**flags)
    writable.check_file(output)
    specs, gpus = find_all(modules), parse_archs(archs)
    downloader = Downloader(Cache(settings), settings, pins=None)
    pins = [pin for spec in specs for pin in pins_of(spec, gpus, downloader, cpus)]
    if len(data := format_lock(pins)) > LOCK_FILE_BYTES:
        message = f"the lock file would be larger than the limit of {LOCK_FILE_BYTES // MIB} MiB"
        raise InputError(message, "lock fewer modules, or narrow it with --arch")
    with writing_to(output):
        write_atomically(output.absolute(), data)
    rows = ((pin.name, pin.version, pin.target, pin.digest[:12]) for pin in pins)
    print_table(("module", "version", "target", "bundle"), rows)
    finish({"bundles": [pin._asdict() for pin in pins]}, as_json)
