import os
from pathlib import Path

import click

from kernelpkg.cache.entry import REPAIR, open_entry
from kernelpkg.cache.layers import Cache, walk_entries
from kernelpkg.cache.scratch import discard
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import FormatError
from kernelpkg.model.codec import UnknownFormatError
from kernelpkg.settings import load_settings
from kernelpkg.threads import in_parallel

_READ_ONLY = "it is never loaded; replace it in that read-only layer"


@click.command("verify")
@click.option("--remove", is_flag=True, help="Delete damaged bundles from the writable layer.")
@options.as_json
def command(remove: bool, as_json: bool) -> None:
    """Check every cached file against its recorded hash.

    \b
    Example:
      kernelpkg verify
    """
    cache = Cache(load_settings())
    entries = [(layer, *entry) for layer in cache.layers for entry in walk_entries(layer)]
    states = in_parallel(_state, (path for *_, path in entries), len(os.sched_getaffinity(0)))
    rows, table, errors = [], [], []
    for (layer, name, path), (found, reason) in zip(entries, states, strict=True):
        state, is_ours = found, layer in cache.own_layers
        if found == "damaged" and remove and is_ours:
            discard(layer, path)
            state = "removed"
        elif found == "damaged":
            errors.append(FormatError(f"{path}: {reason}", REPAIR if is_ours else _READ_ONLY))
        rows.append({"name": name, "path": str(path), "state": state, "reason": reason})
        table.append((name, path.name[:12], state, "see below" if state == "damaged" else reason))
    print_table(("module", "bundle", "state", "reason"), table)
    finish({"bundles": rows}, as_json, errors)


def _state(path: Path) -> tuple[str, str | None]:
    try:
        reason = open_entry(path).damage()
    except UnknownFormatError as error:
        return "skipped", error.message
    except FormatError as error:
        reason = error.message
    if reason and not os.path.lexists(path):
        return "skipped", "it was removed meanwhile"
    return "damaged" if reason else "whole", reason
