"""Data goes to stdout, and all else to stderr."""

import json
import sys
from collections.abc import Iterable, Sequence

import click

from kernelpkg.errors import KernelpkgError
from kernelpkg.model.codec import Json, target_to_json
from kernelpkg.model.host import Target

_GENERAL_HINT = "`kernelpkg doctor` checks this machine and its settings"


def finish(document: Json, as_json: bool, errors: Sequence[KernelpkgError] = ()) -> None:
    """End a command: print the JSON if it was asked for, then the failures. Any means exit 1."""
    if as_json:
        print_json({"ok": not errors, **document})
    for error in errors:
        print_error(error)
    if errors:
        raise click.exceptions.Exit(1)


def print_json(document: Json) -> None:
    click.echo(json.dumps(_with_targets_spelt_out(document), indent=2))


def _with_targets_spelt_out(value: object) -> object:
    """One row serves a table, where a target is a word, and JSON, where it has fields."""
    if isinstance(value, Target):
        return target_to_json(value)
    if isinstance(value, dict):
        return {key: _with_targets_spelt_out(item) for key, item in value.items()}
    return list(map(_with_targets_spelt_out, value)) if isinstance(value, list) else value


def print_error(error: KernelpkgError) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {plain(error.message)}", err=True)
    click.echo(f"{click.style('hint:', fg='cyan')} {plain(error.hint or _GENERAL_HINT)}", err=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Wrapped to fit a terminal; in a pipe, one whole row a line."""
    cells = [[plain(str(cell if cell is not None else "")) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
        for row in (headings, *cells):
            click.echo("  ".join(map(str.ljust, row, widths)).rstrip())
        return
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(*(Column(h, overflow="fold") for h in headings), box=None, pad_edge=False)
    for row in cells:
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


def plain(text: str) -> str:
    """Others' text, such as a yank's reason, must not steer the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
