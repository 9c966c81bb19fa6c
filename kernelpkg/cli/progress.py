"""Download progress: bars on a terminal, and one plain line for each download elsewhere."""

import functools
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kernelpkg import log
from kernelpkg.model.sizes import format_size
from kernelpkg.registry.reader import Progress, Track


@contextmanager
def transfers(verb: str = "downloading") -> Iterator[Track]:
    """Gives `track(label, total_bytes)`. A transfer shows once it first advances."""
    if not (sys.stderr.isatty() and logging.getLogger("kernelpkg").isEnabledFor(logging.INFO)):
        yield lambda label, total: _lazily(lambda: _announce(verb, label, total))
        return
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def add_bar(label: str, total: int) -> Progress:
            return functools.partial(bars.advance, bars.add_task(label, total=total))

        yield lambda label, total: _lazily(lambda: add_bar(label, total))


def _announce(verb: str, label: str, total: int) -> Progress:
    log.info(f"{verb} {label} ({format_size(total)})")
    return lambda _size: None


def _lazily(begin: Callable[[], Progress]) -> Progress:
    guard = threading.Lock()
    begun = functools.cache(begin)

    def advance(size: int) -> None:
        with guard:
            begun()(size)

    return advance
