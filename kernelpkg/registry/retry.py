"""Retries, resumed downloads and a minimum speed, for every kind of store.

`failures.py` decides what is worth a retry. `patience` is KERNELPKG_TIMEOUT.
"""

import random
import time
from collections.abc import Callable
from contextlib import closing
from typing import TypeVar

from kernelpkg import log
from kernelpkg.registry.store import Chunks, RetryableError, Store, TransientError

T = TypeVar("T")

_TRIES = 4  # in a row, without gaining a byte
_RESUMES = 100
_NOTICEABLE = 2  # seconds of waiting, beyond which the user is told
_SLOWEST = 1024  # bytes a second, over a span of the time-out


class Backoff:
    def __init__(self, patience: float) -> None:
        self._failures = 0
        self._deadline = time.monotonic() + 2 * patience

    def pause(self, error: RetryableError) -> None:
        """Sleep before the next try, or raise `error` if no try is left."""
        self._failures += 1
        # Added to the server's own wait, so that clients do not all come back at the same moment.
        delay = error.retry_after + 0.1 * 2**self._failures * random.uniform(0.75, 1.25)
        if self._failures == _TRIES or time.monotonic() + delay > self._deadline:
            raise error
        say = log.info if delay > _NOTICEABLE else log.debug
        say(f"{error.message}; trying again in {delay:.1f} s")
        time.sleep(delay)


def retrying(
    call: Callable[[], T], patience: float, on: type[RetryableError] = RetryableError
) -> T:
    backoff = Backoff(patience)
    while True:
        try:
            return call()
        except on as error:
            backoff.pause(error)


def resuming(store: Store, path: str, start: int, patience: float) -> Chunks:
    """Yield the bytes of an immutable file, resuming after each dropped connection."""
    backoff = Backoff(patience)
    resumes = 0
    while True:
        began = start
        try:
            for chunk in read_with_min_speed(store, path, start, patience):
                start += len(chunk)
                yield chunk
            return
        except RetryableError as error:
            if start > began and resumes < _RESUMES and not isinstance(error, _TooSlowError):
                resumes += 1
                backoff = Backoff(patience)
            else:
                backoff.pause(error)


def read_with_min_speed(store: Store, path: str, start: int, patience: float) -> Chunks:
    """Read a file once. Raise if a remote store sends under 1 KiB/s: no socket would time out."""
    log.debug("reading %s/%s", store.url, path)
    since, received = time.monotonic(), 0
    with closing(store.read(path, start)) as chunks:
        for chunk in chunks:
            yield chunk
            received += len(chunk)
            if (elapsed := time.monotonic() - since) > patience:
                if received < _SLOWEST * elapsed and store.remote:
                    raise _TooSlowError(f"{path} arrives too slowly", "check the network")
                since, received = time.monotonic(), 0


class _TooSlowError(TransientError):
    """Unlike a dropped connection, this uses up a try even though bytes arrived."""
