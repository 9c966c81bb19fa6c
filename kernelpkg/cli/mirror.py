from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import attrgetter

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish, print_table
from kernelpkg.cli.progress import transfers
from kernelpkg.errors import KernelpkgError, MissError
from kernelpkg.model.codec import Json
from kernelpkg.model.lockfile import Pin, Pins
from kernelpkg.registry import open_registry
from kernelpkg.registry.batch import open_writer
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.mirror import in_order, mirror_module, without_absent
from kernelpkg.registry.pinning import Machines
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import find_all, read_pins
from kernelpkg.supply.apps import is_known
from kernelpkg.supply.selection import select


@click.command("mirror")
@options.modules
@click.option("--registry", required=True, metavar="REGISTRY", help="Where to copy from.")
@click.option("--to", required=True, metavar="REGISTRY", help="Where to copy to.")
@options.lock
@options.key
@options.as_json
def command(
    modules: Many, registry: str, to: str, lock: str | None, keys: Many, as_json: bool
) -> None:
    """Copy a registry, or just some of its bundles, to another.

    With a MODULE or an APP, it copies what `lock` would pin for it, and their yanks.
    A whole index keeps its signatures. One that is cut down or merged is signed with --key.

    \b
    Example:
      kernelpkg mirror --registry hf://org/kernels --to /mnt/usb/kernels --lock kernelpkg.lock
    """
    settings = load_settings(lock=lock)
    source = open_registry(registry, settings)
    writer = open_writer(open_registry(to, settings), keys)
    chosen: list[Pin] = []
    if lock and settings.lock:
        locked = read_pins(settings.lock) or ()
        chosen += without_absent(source, locked, shipped.read_table(settings.lock))
    if modules:
        writer.require_key()
        chosen += without_absent(source, *_select(modules, load_settings(registry=(registry,))))
    pins = _by_name(set(chosen)) if lock or modules else dict.fromkeys(source.names())
    if not pins:
        raise MissError(f"there is nothing to copy from {source.url}", "check the registry's URL")
    writer.prepare()
    writer.expect(pins)

    rows: list[Json] = []
    errors: dict[str, KernelpkgError] = {}
    with scratch(Cache(settings)) as work, transfers("copying") as track:
        for name in in_order(source, pins):
            try:
                rows += (
                    {"name": name, "target": b.target, "digest": b.digest, "copied": copied}
                    for b, copied in mirror_module(source, writer, name, pins[name], work, track)
                )
            except KernelpkgError as error:
                errors[name] = error
    errors |= writer.settle()
    rows = [row for row in rows if row["name"] not in errors]
    writer.finish()
    state = {True: "copied", False: "present"}
    table = ((r["name"], r["target"], r["digest"][:12], state[r["copied"]]) for r in rows)
    print_table(("module", "target", "bundle", "state"), table)
    finish({"bundles": rows}, as_json, errors.values())


def _select(modules: Many, settings: Settings) -> tuple[list[Pin], set[str]]:
    """Return the bundles to copy, and the names of the modules that their libraries supply."""
    downloader = Downloader(Cache(settings), settings, None, remember=False)
    specs = find_all(modules, None, lambda name: is_known(name, settings))
    pins, in_apps = select(specs, Machines(), downloader, settings, with_yanked=True)
    return pins, {spec.name for spec in (*specs, *in_apps) if shipped.is_shipped(spec)}


def _by_name(pins: Iterable[Pin]) -> Mapping[str, Pins]:
    name = attrgetter("name")
    return {key: list(group) for key, group in groupby(sorted(pins, key=name), name)}
