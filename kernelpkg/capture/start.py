"""A command under `run`: what it has done so far, and when its start has settled."""

import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelpkg import log
from kernelpkg.capture.child import Command, Ending
from kernelpkg.capture.evidence import gather
from kernelpkg.capture.preparation import Preparation
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.session import Session
from kernelpkg.capture.verdict import UNSEEN, Report, judge
from kernelpkg.model.bundle import Bundle
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings

if TYPE_CHECKING:
    from kernelpkg.capture.libraries import Libraries
    from kernelpkg.capture.record import Recording

RUNNING = Ending(0, was_stopped=False)

_POLLS = 30  # in each quiet period
_SHARE = 0.02  # of the time may go to polling, where the caches hold very many files


class Start:
    """Any thread may ask it for a report or a recording, until its session is closed."""

    def __init__(
        self,
        command: Command,
        session: Session,
        watcher: ProcessWatcher,
        preparation: Preparation,
        settings: Settings,
    ) -> None:
        self.began = time.monotonic()
        self.is_busy = False  # at the last report, something was being compiled, tuned or fetched
        self._command = command
        self._session = session
        self._watcher = watcher
        self._preparation = preparation
        self._settings = settings
        self._reading = threading.Lock()

    @property
    def app_versions(self) -> list[Bundle]:
        """The version that was taken of each APP."""
        return self._preparation.app_versions

    def report(self, ending: Ending = RUNNING) -> Report:
        """Judge what the command has done until now."""
        session, preparation = self._session, self._preparation
        with self._reading:
            session.require_journal()
            session.look_again()
            evidence = gather(session, dict(self._watcher.sightings))
            caches, work = judge(session.folders, evidence, preparation.recorded_keys)
            modules = preparation.with_builds(journal.read(session.work))
        self.is_busy = (
            evidence.is_working or self._watcher.is_building or journal.is_waiting(session.work)
        )
        unseen = [UNSEEN, *(f"the work of {reason}" for reason in evidence.unhooked)]
        unseen += (f"what was in {folder}, which is gone" for folder in session.vanished())
        unused = preparation.unused_after(modules)
        return Report(ending, caches, modules, work, unused, unseen, evidence.turned_off)

    def libraries(self) -> "Libraries":
        """Return the modules that the command has asked `kernelpkg.get()` for."""
        from kernelpkg.capture.libraries import Libraries  # only a push needs them
        from kernelpkg.runtime import asked

        return Libraries(asked.read(self._session.work, self._settings))

    def pause(self) -> bool:
        """Wait a moment, and return True if the session has been closed."""
        time.sleep(0.02)
        return not self._session.work.exists()

    def record(self, folder: Path, prefix: str, libraries: "Libraries") -> "Recording":
        """Write the modules that the command has loaded, and the entries that it has added."""
        from kernelpkg.capture.record import Output, write_recording  # only a push needs them

        with self._reading:
            self._session.look_again()
            evidence = gather(self._session, dict(self._watcher.sightings))
            output = Output(folder, prefix, None)
            return write_recording(
                RUNNING,
                self._command,
                output,
                self._session,
                evidence,
                self._watcher,
                self._settings,
                libraries,
                self.pause,
            )


class Settled(NamedTuple):
    start: Start
    report: Report
    seconds: float  # since `run` began
    is_first: bool  # if not, the command has done more work since it last settled


def follow(
    start: Start,
    quiet: float,
    is_healthy: Callable[[], bool] | None,
    tell: Callable[[Settled], None],
    ended: threading.Event,
) -> None:
    """Call `tell` once the start has settled, and again after each later spell of work.

    It has settled when `is_healthy()`, or with no such test, after `quiet` seconds with no work.
    """
    while is_healthy and not is_healthy():
        if ended.wait(0.25):
            return
    told = seen = None
    since, pause = time.monotonic(), 0.0
    while not ended.wait(pause):
        asked = time.monotonic()
        try:
            report = start.report()
        except Exception as error:  # the last report says so, if it lasts
            log.debug("cannot judge the start: %s", error)
            pause = quiet
            continue
        now, work = time.monotonic(), _work_in(report)
        if start.is_busy:  # so that work which is told of half done is told of again
            work.add(("unfinished",))
        if work != seen or start.is_busy:
            seen, since = work, now
        is_due = now - since >= quiet or (is_healthy is not None and told is None)
        least = quiet if told == work else quiet / _POLLS
        pause = max(least, min((now - asked) / _SHARE, quiet))
        if is_due and work != told and not ended.is_set():
            tell(Settled(start, report, now - start.began, told is None))
            told = work


def _work_in(report: Report) -> set[tuple[str, ...]]:
    modules = {(event.name, event.outcome) for event in report.modules if event.outcome != "served"}
    return {*((item.tool, item.verb, item.what) for item in report.work), *modules}
