import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.names import is_name, split_pin
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.pinning import Machines
from kernelpkg.registry.releases import CHANGES, compare
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import Spec, read_pins
from kernelpkg.supply.apps import is_known
from kernelpkg.supply.selection import select


@click.command("diff")
@click.argument("old", type=click.Path())
@click.argument("new", type=click.Path())
@options.registry
@options.as_json
def command(old: str, new: str, as_json: bool, **flags: Any) -> None:
    """Show what a new lock file reuses, rebuilds, adds and drops.

    In place of a lock file, name an APP or one of its versions.

    \b
    Example:
      kernelpkg diff old.lock new.lock
      kernelpkg diff chat==3 chat==4 --registry ./registry
    """
    changes = compare(_pins(old, flags), _pins(new, flags))
    counts = Counter(change.change for change in changes)
    print_table(("change", "module", "target", "old", "new"), changes)
    if not as_json:
        click.echo(", ".join(f"{counts[change]} {change}" for change in CHANGES))
    finish({"changes": [change._asdict() for change in changes]}, as_json)


def _pins(text: str, flags: dict[str, Any]) -> Collection[Pin]:
    """Return the bundles of a lock file, or those of an APP and its modules, yanked or not."""
    if not os.path.isfile(text):
        settings = load_settings(**flags)
        if "==" in text or (is_name(text) and is_known(text, settings)):
            spec = Spec(*split_pin(text)) if "==" in text else Spec(text)
            downloader = Downloader(Cache(settings), settings, None, remember=False)
            return select([spec], Machines(), downloader, settings, with_yanked=True).pins
    return read_pins(Path(text)) or ()
