from collections.abc import Iterable, Mapping
from itertools import groupby
from operator import attrgetter
from pathlib import Path

import click

from kernelpkg import log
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
from kernelpkg.registry.mirror import mirror_module
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.releases import pins_of
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import find_all, read_pins
from kernelpkg.supply.apps import is_known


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

    With a MODULE or an APP, it copies what `lock` would pin for it.
    A whole index keeps its signatures. One that is cut down or merged is signed with --key.

    \b
    Example:
      kernelpkg mirror --registry hf://org/kernels --to /mnt/usb/kernels --lock kernelpkg.lock
    """
    settings = load_settings(lock=lock)
    source = open_registry(registry, settings)
    writer = open_writer(open_registry(to, settings), keys)
    chosen = _locked(settings.lock, source) if lock and settings.lock else []
    chosen += _pins_of(modules, load_settings(registry=(registry,))) if modules else ()
    pins = _by_name(set(chosen)) if lock or modules else dict.fromkeys(source.names())
    if not pins:
        raise MissError(f"there is nothing to copy from {source.url}", "check the registry's URL")
    writer.prepare()
    writer.expect(pins)

    rows: list[Json] = []
    errors: dict[str, KernelpkgError] = {}
    with scratch(Cache(settings)) as work, transfers("copying") as track:
        for name, own in pins.items():
            try:
                rows += (
                    {"name": name, "target": b.target, "digest": b.digest, "copied": copied}
                    for b, copied in mirror_module(source, writer, name, own, work, track)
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


def _locked(lock: Path, source: Registry) -> list[Pin]:
    """Return a lock file's bundles, less those that a library supplies and `source` lacks."""
    pins = list(read_pins(lock) or ())
    for name in shipped.read_table(lock):
        envelope = source.envelope(name)
        listed = {listing.digest for listing in envelope.index.bundles} if envelope else set()
        if lacking := {pin for pin in pins if pin.name == name and pin.digest not in listed}:
            log.warn(f"{name} is not copied whole: its package or its own registry must supply it")
            pins = [pin for pin in pins if pin not in lacking]
    return pins


def _pins_of(modules: Many, settings: Settings) -> list[Pin]:
    downloader = Downloader(Cache(settings), settings, None, remember=False)
    specs = find_all(modules, None, lambda name: is_known(name, settings))
    return [pin for spec in specs for pin in pins_of(spec, (), downloader)]


def _by_name(pins: Iterable[Pin]) -> Mapping[str, Pins]:
    name = attrgetter("name")
    return {key: list(group) for key, group in groupby(sorted(pins, key=name), name)}
