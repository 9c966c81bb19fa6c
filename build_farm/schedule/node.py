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
from build_farm.schedule.resources import Resources, available
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch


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
        self.callback(self._closed.set)

    async def perform(self, work: Work) -> Outcome:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._perform, work)

    def _perform(self, work: Work) -> Outcome:
        roots = work.checkout.view.roots if work.checkout else {}
        with ExitStack() as stack:
            if self._is_background:
                stack.enter_context(
                    share_of(self._cache, self.resources, work.memory, self._closed)
                )
            return perform(work.task, work.toolchain, roots, self._folder, self._line)
