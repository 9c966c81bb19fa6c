import os
from collections.abc import Iterator
from pathlib import Path

import click

from kernelpkg.cache.entry import REINSTALL, REPAIR, open_entry, vendored_folders
from kernelpkg.cache.layers import Cache, walk_entries
from kernelpkg.cache.scratch import discard
from kernelpkg.cache.stale import other_sources
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import FormatError, KernelpkgError, MissError
from kernelpkg.model.codec import UnknownFormatError
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import Spec, find_all
from kernelpkg.threads import in_parallel

_READ_ONLY = "it is never loaded; replace it in that read-only layer"


@click.command("verify")
@options.modules
@click.option("--remove", is_flag=True, help="Delete damaged bundles from the writable layer.")
@options.as_json
def command(modules: Many, remove: bool, as_json: bool) -> None:
    """Check every cached file against its recorded hash.

    With a MODULE, check its bundles alone, and its vendored ones against its sources too.

    \b
    Example:
      kernelpkg verify
      kernelpkg verify src/mylib/kernels
    """
    cache = Cache(load_settings())
    entries = [(layer, *entry) for layer in cache.layers for entry in walk_entries(layer)]
    specs = find_all(modules) if modules else []
    if modules:
        names = {spec.name for spec in specs}
        entries = [item for item in entries if item[1].partition("@")[0] in names]
    states = in_parallel(_state, (path for *_, path in entries), len(os.sched_getaffinity(0)))
    rows, table = [], []
    errors: list[KernelpkgError] = []
    for (layer, name, path), (found, reason) in zip(entries, states, strict=True):
        state, is_ours = found, layer in cache.own_layers
        if found == "damaged" and remove and is_ours:
            discard(layer, path)
            state = "removed"
        elif found == "damaged":
            errors.append(FormatError(f"{path}: {reason}", REPAIR if is_ours else _READ_ONLY))
        rows.append({"name": name, "path": str(path), "state": state, "reason": reason})
        table.append((name, path.name[:12], state, "see below" if state == "damaged" else reason))
    for name, path, state, reason in (row for spec in specs for row in _vendored(spec)):
        if is_faulty := state in ("damaged", "stale"):
            errors.append(FormatError(f"{path}: {reason}", REINSTALL))
        rows.append({"name": name, "path": str(path), "state": state, "reason": reason})
        table.append((name, path.name, state, "see below" if is_faulty else reason))
    checked = {str(row["name"]).partition("@")[0] for row in rows}
    for spec in (spec for spec in specs if spec.name not in checked):
        hint = "if its package should hold them, see that the wheel has its .bundles folder"
        errors.append(MissError(f"{spec} has no vendored or cached bundle to verify", hint))
    print_table(("module", "bundle", "state", "reason"), table)
    finish({"bundles": rows}, as_json, errors)


def _vendored(spec: Spec) -> Iterator[tuple[str, Path, str, str | None]]:
    for path in vendored_folders(spec.sources):
        state, reason = _state(path)
        if state == "whole" and spec.sources:
            reason = other_sources(open_entry(path).bundle, spec.sources)
            state = "stale" if reason else state
        yield spec.name, path, state, reason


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
