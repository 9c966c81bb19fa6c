from collections import Counter
from pathlib import Path

import click

from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.registry.releases import CHANGES, compare
from kernelpkg.sources.find import read_pins


@click.command("diff")
@click.argument("old", type=click.Path(path_type=Path))
@click.argument("new", type=click.Path(path_type=Path))
@options.as_json
def command(old: Path, new: Path, as_json: bool) -> None:
    """Show what a new lock file reuses, rebuilds, adds and drops.

    \b
    Example:
      kernelpkg diff old.lock new.lock
    """
    changes = compare(read_pins(old) or (), read_pins(new) or ())
    counts = Counter(change.change for change in changes)
    print_table(("change", "module", "target", "old", "new"), changes)
    if not as_json:
        click.echo(", ".join(f"{counts[change]} {change}" for change in CHANGES))
    finish({"changes": [change._asdict() for change in changes]}, as_json)
