import time
from pathlib import Path

import click

from kernelpkg import log
from kernelpkg.cache import gc
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import time_in
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.files import writing_to
from kernelpkg.model.sizes import format_size, parse_size
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import read_pins


@click.command("gc")
@click.option("--max-size", metavar="SIZE", help="Shrink the cache to this, as in 20GB.")
@options.repeatable(
    "--keep",
    metavar="LOCK",
    type=click.Path(path_type=Path),
    help="Spare this lock file's bundles. Without --max-size, all others go. Repeatable.",
)
@options.dry_run
@options.as_json
def command(max_size: str | None, keep: tuple[Path, ...], dry_run: bool, as_json: bool) -> None:
    """Free space in the writable cache, least recently used first.

    With no option it removes only what finished or killed work has left behind.

    \b
    Example:
      kernelpkg gc --max-size 20GB --keep current.lock --keep previous.lock
    """
    settings = load_settings()
    limit = parse_size(max_size) if max_size is not None else 0 if keep else None
    kept = {pin.digest for lock in (*keep, settings.lock) for pin in read_pins(lock) or ()}
    cache = Cache(settings)
    removed: list[gc.Item] = []
    remaining = 0
    for layer in filter(Path.is_dir, cache.own_layers):
        items = gc.survey(layer)
        doomed = gc.choose(items, limit, kept, time.time() if dry_run else time_in(layer) / 1e9)
        if not dry_run:
            with writing_to(layer):
                gc.remove(layer, doomed)
        removed += doomed
        remaining += sum(item.size for item in items) - sum(item.size for item in doomed)

    freed = sum(item.size for item in removed)
    bundles = [item for item in removed if item.kind == "bundle"]
    if bundles:
        table = ((item.name, item.path.name[:12], format_size(item.size)) for item in bundles)
        print_table(("module", "bundle", "size"), table)
    verb = "would free" if dry_run else "freed"
    log.info(f"{verb} {format_size(freed)}, leaving {format_size(remaining)}")
    rows = [{"name": item.name, "path": str(item.path), "bytes": item.size} for item in bundles]
    finish({"bundles": rows, "freed_bytes": freed, "remaining_bytes": remaining}, as_json)
