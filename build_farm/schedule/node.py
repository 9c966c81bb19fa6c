"""A node is a machine that runs tasks. This file has the local one, and `cluster` has Ray's."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from threading import Event
from typing import NamedTuple, Protocol

from build_farm.compile.checkout import Checkout
from build_farm.compile.task_dir import Task, TaskResult, kill_pipe, run_task
from build_farm.schedule.budget import reserve_budget
from build_farm.schedule.resources import Resources, available
from build_farm.schedule.workers import WorkerPool
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import build_scratch

_READERS_PER_PROCESS = 4


class NodeLostError(Exception):
    """The node can run no more tasks. The task is not at fault, and can run elsewhere."""


class Work(NamedTuple):
    """A task with all that a node needs to run it. `checkout` is None if it reads no sources."""

    task: Task
    toolchain: Toolchain
    checkout: Checkout | None
    memory: int


class Node(Protocol):
    name: str
    resources: Resources
    most_tasks: int  # more than its CPUs, if the last tasks of a build may share them
    toolchains: Sequence[Toolchain]

    async def run(self, work: Work) -> TaskResult: ...


class LocalNode(ExitStack):
    """This machine. Closing it kills every compiler, and then removes their folders.

    With `is_background`, tasks also wait for room in the budget that background builds share.
    With `shares_cpus`, up to twice as many tasks as CPUs may run.
    """

    def __init__(
        self,
        cache: Cache,
        toolchains: Sequence[Toolchain],
        jobs: int | None = None,
        is_background: bool = False,
        shares_cpus: bool = False,
    ) -> None:
        super().__init__()
        self.name = "this machine"
        self.toolchains = toolchains
        cpus, memory = available()
        self.resources = Resources(jobs or cpus, memory)
        self.most_tasks = self.resources.cpus * (2 if shares_cpus else 1)
        self._cache = cache
        self._is_background = is_background
        self._closed = Event()
        self._folder = self.enter_context(build_scratch(cache))
        self._threads = self.enter_context(ThreadPoolExecutor(self.most_tasks))
        self._kill_fd = self.enter_context(kill_pipe())
        self._pool: WorkerPool | None = None
        self._reading = 0  # how many running tasks read sources
        self.callback(self._closed.set)

    async def run(self, work: Work) -> TaskResult:
        reads_sources = work.checkout is not None
        is_busy = reads_sources and self._reading >= _READERS_PER_PROCESS
        pool = self._worker_pool() if is_busy else None
        self._reading += reads_sources
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._run, work, pool)
        finally:
            self._reading -= reads_sources

    def _worker_pool(self) -> WorkerPool:
        if self._pool is None:
            self._pool = WorkerPool(self.resources.cpus)
            self.callback(self._pool.close)
        return self._pool

    def _run(self, work: Work, pool: WorkerPool | None) -> TaskResult:
        roots = work.checkout.view.roots if work.checkout else {}
        arguments = work.task, work.toolchain, roots, self._folder
        most = self.resources._replace(cpus=self.most_tasks)
        budget = reserve_budget(self._cache, most, work.memory, self._closed)
        with budget if self._is_background else nullcontext():
            return (pool and pool.run(*arguments)) or run_task(*arguments, self._kill_fd)
