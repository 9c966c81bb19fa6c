"""A machine that runs tasks. This one is the default; `cluster` has the others."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event
from typing import NamedTuple, Protocol

from build_farm.checkout import Checkout
from build_farm.compile.bench import Outcome, Task, lifeline, perform
from build_farm.schedule.budget import share_of
from build_farm.schedule.helpers import Helpers
from build_farm.schedule.resources import Resources, available
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch

_READERS_PER_PROCESS = 4


class NodeLostError(Exception):
    """The node is gone, through no fault of the task."""


class Work(NamedTuple):
    """`checkout` is None for a task that reads no sources."""

    task: Task
    toolchain: Toolchain
    checkout: Checkout | None
    memory: int


class Node(Protocol):
    name: str
    resources: Resources
    toolchains: Sequence[Toolchain]

    async def perform(self, work: Work) -> Outcome: ...


class LocalNode(ExitStack):
    """When it is closed, every compiler is killed before its folder is removed.

    With `is_background`, tasks also keep to the budget that such builds share.
    """

    def __init__(
        self,
        cache: Cache,
        toolchains: Sequence[Toolchain],
        jobs: int | None = None,
        is_background: bool = False,
    ) -> None:
        super().__init__()
        self.name = "this machine"
        self.toolchains = toolchains
        cpus, memory = available()
        self.resources = Resources(jobs or cpus, memory)
        self._cache = cache
        self._is_background = is_background
        self._closed = Event()
        self._folder = self.enter_context(scratch(cache))
        self._threads = self.enter_context(ThreadPoolExecutor(self.resources.cpus))
        self._line = self.enter_context(lifeline())
        self._helpers: Helpers | None = None
        self._reading = 0  # how many running tasks read sources
        self.callback(self._closed.set)

    async def perform(self, work: Work) -> Outcome:
        reads = work.checkout is not None
        helpers = self._helped() if reads and self._reading >= _READERS_PER_PROCESS else None
        self._reading += reads
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._perform, work, helpers)
        finally:
            self._reading -= reads

    def _helped(self) -> Helpers:
        if self._helpers is None:
            self._helpers = Helpers(self.resources.cpus)
            self.callback(self._helpers.close)
        return self._helpers

    def _perform(self, work: Work, helpers: Helpers | None) -> Outcome:
        roots = work.checkout.view.roots if work.checkout else {}
        arguments = work.task, work.toolchain, roots, self._folder
        with ExitStack() as stack:
            if self._is_background:
                stack.enter_context(
                    share_of(self._cache, self.resources, work.memory, self._closed)
                )
            return (helpers and helpers.perform(*arguments)) or perform(*arguments, self._line)
