"""Run a command in a session, watching its processes and answering its observers' requests."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from kernelpkg import log
from kernelpkg.capture import child
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.session import Session
from kernelpkg.files import list_folder
from kernelpkg.startup._kernelpkg.folders import REQUESTS
from kernelpkg.startup._kernelpkg.observer import PLAN

_START_SECONDS = 600  # after this long, a server is polled less often
_PAUSE, _LATER_PAUSE = 0.005, 0.05
_CPU_SHARE = 0.03  # of one core, on a machine with very many processes


def supervise(
    command: child.Command,
    session: Session,
    watcher: ProcessWatcher,
    meanwhile: Callable[[], None] = lambda: None,
) -> child.Ending:
    """Run the command to its end.

    `meanwhile` is called as soon as it has started. Its Python processes wait for that call to
    return when they have imported one of the session's gates.
    """
    ended = threading.Event()
    watching: list[threading.Thread] = []

    def serve() -> None:
        try:
            meanwhile()
        finally:
            _poll(lambda: _answer_requests(session), ended)

    def on_start(pid: int) -> None:
        try:
            threading.Thread(target=serve, daemon=True).start()  # a download must not delay the end
            thread = threading.Thread(target=_poll, args=(lambda: watcher.look(pid), ended))
            thread.start()
            watching.append(thread)
        except RuntimeError:  # at the limit of processes; the observers then wait for no answer
            with suppress(OSError):
                (session.work / PLAN).unlink()
                (session.work / REQUESTS).rename(session.work / "unanswered")

    try:
        return child.run(command.with_variables(session.environment), on_start)
    finally:
        ended.set()
        session.close()
        for thread in watching:
            thread.join()


def _poll(step: Callable[[], None], ended: threading.Event) -> None:
    began, pause = time.monotonic(), 0.0
    while not ended.wait(pause):
        cpu_time = time.thread_time()
        step()
        least = _PAUSE if time.monotonic() - began < _START_SECONDS else _LATER_PAUSE
        pause = min(max(least, (time.thread_time() - cpu_time) / _CPU_SHARE), _LATER_PAUSE)


def _answer_requests(session: Session) -> None:
    session.keep_alive()
    for name in list_folder(session.work / REQUESTS):
        if not name.endswith(".tmp"):
            path = session.work / REQUESTS / name
            try:
                request = json.loads(path.read_bytes())
                if "variable" in request:  # a gate's request names none
                    session.follow(request["variable"], request["value"], request["cwd"])
            except Exception as error:  # whatever it is, the process that asked must go on
                log.warn(f"a folder that the command chose is not seeded: {error}")
            path.unlink(missing_ok=True)
