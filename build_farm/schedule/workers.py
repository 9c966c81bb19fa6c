"""Processes that take tasks off the builder's own interpreter.

Reading a preprocessor's output is Python's work, a quarter of the task. On a machine with many
cores, threads alone would queue for the interpreter while the cores stood idle.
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
    """Each is started when it is first needed, and ends with `close` or with this process."""

    def __init__(self, most: int) -> None:
        context = multiprocessing.get_context("spawn")
        theirs, self._ours = context.Pipe(duplex=False)
        self._pool = ProcessPoolExecutor(most, context, _serve_while_open, (theirs,))

    def run(self, task: Task, toolchain: Toolchain, roots: Roots, top: Path) -> TaskResult | None:
        """None if the helpers are gone, and the caller must do the task itself."""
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
