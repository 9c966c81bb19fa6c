"""Tell operators of a start while its server runs: a log line, a metrics file and the push."""

import math
import threading
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from kernelpkg import log
from kernelpkg.capture.start import Settled, Start, follow
from kernelpkg.capture.verdict import Report
from kernelpkg.errors import InputError
from kernelpkg.files import write_atomically
from kernelpkg.fleet import metrics
from kernelpkg.fleet.push import Pusher

_PATIENCE = 10  # quiet periods, after which a health URL that still fails is mentioned


class Monitor:
    """The `Follower` of `kernelpkg run`. `quiet` is how long no work counts as settled."""

    def __init__(
        self, quiet: float, health_url: str | None, file: Path | None, pusher: Pusher | None
    ) -> None:
        self.keeps_recording = pusher is not None
        self._quiet = quiet
        self._url = health_url and _checked(health_url)
        self._file = file and file.absolute()
        self._pusher = pusher
        self._overdue = time.monotonic() + _PATIENCE * quiet
        self._settled: float | None = None
        self._writing = threading.Lock()
        self._is_over = False
        self._write(None)  # the file may be an earlier container's

    def follow(self, start: Start, ended: threading.Event) -> None:
        follow(start, self._quiet, self._is_healthy if self._url else None, self._tell, ended)

    def finish(self, start: Start, report: Report) -> None:
        """Push for a command that has succeeded. One that was stopped must not wait for that."""
        if self._pusher and not (report.ending.status or report.ending.was_stopped):
            self._pusher.push_last(start, report)

    def close(self, report: Report) -> None:
        """Write the last metrics."""
        self._write(report, is_last=True)

    def _tell(self, settled: Settled) -> None:
        start, report, seconds, is_first = settled
        cause = "its health URL answers" if self._url else f"{self._quiet:g} s with no work"
        if is_first:
            self._settled = seconds
        when = f"settled after {seconds:.0f} s ({cause})" if is_first else f"after {seconds:.0f} s"
        log.info(f"{when}: {report.verdict}")
        self._write(report)
        if self._pusher:
            self._pusher.push(start, report)
            self._write(report)

    def _is_healthy(self) -> bool:
        import http.client
        import urllib.error
        import urllib.request

        assert self._url
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(self._url, timeout=5):
                return True
        except (OSError, ValueError, http.client.HTTPException) as error:
            if time.monotonic() > self._overdue:
                self._overdue = math.inf
                cause = error.reason if type(error) is urllib.error.URLError else error
                log.info(f"the start has not settled yet: its health URL gives {cause}")
            return False

    def _write(self, report: Report | None, is_last: bool = False) -> None:
        with self._writing:
            if self._file and not self._is_over:
                push = self._pusher.outcome if self._pusher else {}
                try:
                    write_atomically(self._file, metrics.render(report, self._settled, push))
                except OSError as error:
                    log.warn_once(f"cannot write the metrics to {self._file}: {error.strerror}")
            self._is_over |= is_last


def _checked(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if (
            parts.scheme in ("http", "https")
            and parts.hostname
            and parts.port != 0
            and not parts.username
        ):
            return url
    raise InputError(
        "--health-url is not an HTTP URL with no login",
        "write it as in http://127.0.0.1:8000/health",
    )
