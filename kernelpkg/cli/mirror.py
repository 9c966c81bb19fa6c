import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.cli.progress import transfers
from kernelpkg.errors import KernelpkgError, MissError
from kernelpkg.model.codec import Json
from kernelpkg.registry import open_registry
from kernelpkg.registry.mirror import mirror_module
from kernelpkg.registry.writer import Writer
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import read_pins


@click.command("mirror")
@click.option("--registry", required=True, metavar="REGISTRY", help="Where to copy from.")
@click.option("--to", required=True, metavar="REGISTRY", help="Where to copy to.")
@options.lock
@options.key
@options.as_json
def command(registry: str, to: str, lock: str | None, keys: tuple[str, ...], as_json: bool) -> None:
    """Copy a registry, or just a lock file's bundles, to another.

    A whole index keeps its signatures. One that is cut down or merged is signed with --key.

    \b
    Example:
      kernelpkg mirror --registry hf://org/kernels --to /mnt/usb/kernels --lock kernelpkg.lock
    """
    settings = load_settings(lock=lock)
    source = open_registry(registry, settings)
    writer = Writer(open_registry(to, settings), keys)
    pins = read_pins(settings.lock) if lock else None
    names = source.names() if pins is None else sorted({pin.name for pin in pins})
    if not names:
        raise MissError(f"there is nothing to copy from {source.url}", "check the registry's URL")
    writer.prepare()

    rows: list[Json] = []
    errors = []
    with scratch(Cache(settings)) as work, transfers("copying") as track:
        for name in names:
            try:
                rows += (
                    {"name": name, "target": b.target, "digest": b.digest, "copied": copied}
                    for b, copied in mirror_module(source, writer, name, pins, work, track)
                )
            except KernelpkgError as error:
                errors.append(error)
    writer.finish()
    state = {True: "copied", False: "present"}
    table = ((r["name"], r["target"], r["digest"][:12], state[r["copied"]]) for r in rows)
    print_table(("module", "target", "bundle", "state"), table)
    finish({"bundles": rows}, as_json, errors)
