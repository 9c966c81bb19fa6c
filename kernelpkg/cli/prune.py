from pathlib import Path

import click

from kernelpkg import log
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish, print_table
from kernelpkg.model.codec import Json
from kernelpkg.model.index import Listing
from kernelpkg.model.sizes import format_size
from kernelpkg.registry import open_registry
from kernelpkg.registry.batch import open_writer
from kernelpkg.registry.prune import Pruner
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import read_pins


@click.command("prune")
@click.option("--registry", required=True, metavar="REGISTRY", help="A folder or an s3 URL.")
@click.option(
    "--keep-versions",
    metavar="N",
    type=click.IntRange(min=1),
    help="Keep the N newest versions of each module and APP, for each kind of host.",
)
@options.repeatable(
    "--keep",
    metavar="LOCK",
    type=click.Path(path_type=Path),
    help="Spare this lock file's bundles. Alone, it implies --keep-versions 1. Repeatable.",
)
@click.option(
    "--grace",
    metavar="HOURS",
    type=click.IntRange(0, 1_000_000),
    default=24,
    show_default=True,
    help="Delete only files that have been out of use this long. With 0, nobody may be publishing.",
)
@options.key
@options.dry_run
@options.as_json
def command(
    registry: str,
    keep_versions: int | None,
    keep: tuple[Path, ...],
    grace: int,
    keys: Many,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Remove from a registry what no kept version or lock file needs.

    Without --keep-versions or --keep, every version stays, and it deletes only the files that
    earlier prunes and killed publishers have left behind.

    \b
    Example:
      kernelpkg prune --registry ./registry --keep-versions 3 --keep current.lock --dry-run
    """
    if not registry.strip():
        raise click.UsageError("--registry is empty.")
    settings = load_settings()
    locked = [pin for lock in (*keep, settings.lock) for pin in read_pins(lock) or ()]
    writer = open_writer(open_registry(registry, settings), keys)
    pruner = Pruner(writer, keep_versions or (1 if keep else None), locked)
    removed, space, errors = pruner.run(grace * 3600, dry_run)

    rows = [_row(name, listing) for name, listings in removed.items() for listing in listings]
    if rows:
        print_table(("module", "version", "target", "bundle", "size"), map(_cells, rows))
    remove, free = ("would remove", "free") if dry_run else ("removed", "freed")
    log.info(
        f"{remove} {len(rows)} bundle{'s' * (len(rows) != 1)} and {free} "
        f"{format_size(space.freed)}, leaving {format_size(space.remaining)}"
    )
    if space.waiting:
        log.info(
            f"{format_size(space.waiting)} of that is no longer listed, and may still be in use: "
            f"prune again in {grace} h to free it"
        )
    sizes = {f"{name}_bytes": size for name, size in space._asdict().items()}
    finish({"bundles": rows, **sizes}, as_json, errors)


def _row(name: str, listing: Listing) -> Json:
    fields = {"versions": listing.versions, "target": listing.target, "digest": listing.digest}
    return {"name": name, **fields, "bytes": listing.size}


def _cells(row: Json) -> tuple[object, ...]:
    versions = ", ".join(row["versions"])
    return row["name"], versions, row["target"], row["digest"][:12], format_size(row["bytes"])
