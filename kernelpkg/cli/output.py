"""Print results to stdout, and everything else to stderr."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click

from kernelpkg.errors import KernelpkgError
from kernelpkg.model.codec import Json, target_to_json
from kernelpkg.model.host import Target
from kernelpkg.text import plain

_GENERAL_HINT = "`kernelpkg doctor` checks this machine and its settings"


def finish(document: Json, as_json: bool, errors: Iterable[KernelpkgError] = ()) -> None:
    """End a command: print the JSON if it was asked for, then each distinct error, and exit."""
    distinct = {str(error): error for error in errors}
    if as_json:
        print_json({"ok": not distinct, **document})
    for error in distinct.values():
        print_error(error)
    if distinct:
        raise click.exceptions.Exit(1)


def print_json(document: Json) -> None:
    click.echo(json.dumps(_with_targets_spelt_out(document), indent=2))


def _with_targets_spelt_out(value: object) -> object:
    """Replace each Target in a document with its JSON object."""
    if isinstance(value, Target):
        return target_to_json(value)
    if isinstance(value, dict):
        return {key: _with_targets_spelt_out(item) for key, item in value.items()}
    return list(map(_with_targets_spelt_out, value)) if isinstance(value, list) else value


def print_error(error: KernelpkgError) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {plain(error.message)}", err=True)
    click.echo(f"{click.style('hint:', fg='cyan')} {plain(error.hint or _GENERAL_HINT)}", err=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, unless the command was given --json. In a pipe, each row is one line.

    On a terminal the last column wraps, between words only, so that a name can be copied. If that
    is not enough, each row is printed as a block with a line for each column.
    """
    if click.get_current_context().meta.get("json"):
        return
    cells = [[plain(str(cell if cell is not None else "")) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    indent = sum(widths[:-1]) + 2 * len(widths[:-1])
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize
    longest = max(len(word) for row in (headings, *cells) for word in row[-1].split())
    if indent + longest <= width or indent <= width // 3:  # blocks would not help a long path
        for *first, last in (headings, *cells):
            _print_wrapped("  ".join(map(str.ljust, first, widths)).ljust(indent), last, width)
        return
    for row in cells:
        for heading, cell in zip(headings, row, strict=True):
            _print_wrapped(heading.ljust(max(map(len, headings)) + 2), cell, width)
        click.echo()


def _print_wrapped(start: str, text: str, width: int) -> None:
    room = max(width - len(start), 1)
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    click.echo((start + f"\n{' ' * len(start)}".join(lines)).rstrip())
