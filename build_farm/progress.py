"""Show progress on stderr: a live display on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from build_farm.plan.cell import CellResult
from build_farm.schedule.scheduler import Scheduler
from kernelpkg import log
from kernelpkg.text import plain

_QUIET_SECONDS = 60  # CI systems end a job that prints nothing for long
_JOBS_SHOWN = 8


@contextmanager
def showing_progress(scheduler: Scheduler, total: int) -> Iterator[Callable[[CellResult], None]]:
    """Show progress during the block. Yield a function to call with each cell's result."""
    started = time.monotonic()
    done = 0

    def report(result: CellResult) -> None:
        nonlocal done
        done += 1
        log.info(f"[{done}/{total}] {result.state} {result.name} {result.built_for}")

    def status() -> list[str]:
        now, left = time.monotonic(), scheduler.seconds_left
        remaining = "preprocessing" if left is None else f"about {_clock(left)} left"
        jobs = sorted(scheduler.running, key=lambda job: job.started)
        counts = f"{len(jobs)} running, {scheduler.waiting} waiting"
        return [
            f"[{done}/{total}] {counts}, {_clock(now - started)} elapsed, {remaining}",
            *(f"  {_clock(now - j.started)} {j.cell} {j.name}" for j in jobs[:_JOBS_SHOWN]),
        ]

    with (_live if log.is_interactive() else _lines)(status):
        yield report


@contextmanager
def _live(status: Callable[[], list[str]]) -> Iterator[None]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def render() -> Text:
        return Text(plain("\n".join(status())), no_wrap=True, overflow="ellipsis")

    console = Console(stderr=True)
    with Live(console=console, get_renderable=render, refresh_per_second=5, transient=True):
        yield


@contextmanager
def _lines(status: Callable[[], list[str]]) -> Iterator[None]:
    ended = Event()

    def repeat() -> None:
        while not ended.wait(_QUIET_SECONDS):
            log.info(status()[0])

    Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02}"
