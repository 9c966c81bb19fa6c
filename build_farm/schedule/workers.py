"""Run tasks in worker processes, so that they do not all compete for the builder's GIL.

A quarter of a preprocessing task is Python code that reads the output. With threads alone, that
would leave most cores of a large machine idle.
"""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Thread

from build_farm.compile.task_dir import Task, TaskResult, run_in_worker
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.refs import Roots


class WorkerPool:
    """Each worker starts when first needed, and ends on `close` or when this process does."""

    def __init__(self, most: int) -> None:
        context = multiprocessing.get_context("spawn")
        theirs, self._ours = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(most, context, _serve_while_open, (theirs,))

    def run(self, task: Task, toolchain: Toolchain, roots: Roots, top: Path) -> TaskResult | None:
        """Run a task in a worker. Return None if the pool is broken, so the caller must run it."""
        try:
            result = self._pool.submit(run_in_worker, task, toolchain, roots, top).result()
        except (BrokenProcessPool, RuntimeError):
            return None
        if isinstance(result, KernelpkgError):
            raise result
        return result

    def close(self) -> None:
        self._ours.close()
        self._pool.shutdown()


def _serve_while_open(pipe: Connection) -> None:
    def watch() -> None:
        wait([pipe])
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    Thread(target=watch, daemon=True).start()
