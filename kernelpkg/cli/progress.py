"""Download progress: bars on a terminal, and one plain line for each download elsewhere."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpkg import log
from kernelpkg.model.sizes import format_size
from kernelpkg.registry.reader import Progress, Track
from kernelpkg.text import plain


@contextmanager
def transfers(verb: str = "downloading") -> Iterator[Track]:
    """Yield `track(label, total_bytes)`. A transfer is shown once its first bytes arrive."""
    if not log.is_interactive():
        yield functools.partial(_lazily, functools.partial(_announce, verb))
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
            task, left = bars.add_task(plain(label), total=total), total

            def advance(size: int) -> None:
                nonlocal left
                left -= size
                bars.update(task, advance=size, visible=left > 0)

            return advance

        yield functools.partial(_lazily, add_bar)


def _announce(verb: str, label: str, total: int) -> Progress:
    log.info(f"{verb} {label} ({format_size(total)})")
    return lambda _size: None


def _lazily(track: Track, label: str, total: int) -> Progress:
    guard = threading.Lock()
    begun = functools.cache(track)

    def advance(size: int) -> None:
        with guard:
            begun(label, total)(size)

    return advance
