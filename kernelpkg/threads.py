"""Run blocking calls on daemon threads, so that neither a deadline nor Ctrl-C waits for them."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def within(seconds: float, call: Callable[[], R]) -> R:
    """Return `call()`, or abandon it after `seconds` and raise TimeoutError."""
    return _start(lambda _: call(), [None], 1)[0].result(seconds)


def in_parallel(call: Callable[[T], R], items: Iterable[T], workers: int) -> list[R]:
    """Return `call(item)` for each item, in order. On a failure, start no more calls and raise."""
    items = list(items)
    if len(items) == 1 and threading.current_thread() is not threading.main_thread():
        return [call(items[0])]  # Ctrl-C does not reach this thread, so another gains nothing
    futures = _start(call, items, workers)
    try:
        return [future.result() for future in futures]
    except Exception:
        for running in [future for future in futures if not future.cancel()]:
            running.exception()
        raise


def _start(call: Callable[[T], R], items: Iterable[T], workers: int) -> list[Future[R]]:
    queue: SimpleQueue[tuple[T, Future[R]]] = SimpleQueue()
    futures: list[Future[R]] = []
    for item in items:
        futures.append(Future())
        queue.put((item, futures[-1]))

    def work() -> None:
        while True:
            try:
                item, future = queue.get_nowait()
            except Empty:
                return
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in range(min(workers, len(futures))):
        threading.Thread(target=work, daemon=True).start()
    return futures
