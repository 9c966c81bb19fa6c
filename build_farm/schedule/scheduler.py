"""Queue every task of a build, and start the longest first, on a node that has room for it."""

import asyncio
import time
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from build_farm.compile.task_dir import TaskResult, Usage
from build_farm.schedule.history import Cost
from build_farm.schedule.node import Node, NodeLostError, Work
from build_farm.schedule.sharing import is_sharing_faster
from kernelpkg import log
from kernelpkg.errors import BuildError
from kernelpkg.model.sizes import format_size

_BATCH_SECONDS = 0.002  # jobs that become ready together are all queued before any starts


class Stage(IntEnum):
    """The kinds of job, most urgent first. A link is short and completes a bundle."""

    PREPROCESS = 0
    LINK = 1
    COMPILE = 2


class JobCancelledError(Exception):
    """The job was dropped, because another job of its cell failed."""


@dataclass(eq=False)
class Job:
    """A queued task. `work(memory)` loads it, so that a waiting job takes little memory."""

    cell: str
    name: str
    stage: Stage
    toolchain: str  # Toolchain.identity
    cost: Cost
    work: Callable[[int], Work]
    owner: object = None
    started: float = 0
    most_beside: int = 0  # the most other jobs that ran on its node at one time

    @property
    def seconds_left(self) -> float:
        """An estimate for a running job. One that is overdue needs half of its delay again."""
        elapsed = time.monotonic() - self.started
        return max(self.cost.seconds - elapsed, (elapsed - self.cost.seconds) / 2)


class Span(NamedTuple):
    """One attempt at a job, for the trace. It does not refer to the job, which can be freed."""

    cell: str
    name: str
    stage: Stage
    node: str
    lane: int
    start: float
    end: float
    result: str = "interrupted"
    usage: Usage | None = None


@dataclass(eq=False)
class _NodeLoad:
    node: Node
    identities: frozenset[str]
    running: dict[int, Job] = field(default_factory=dict)  # by lane, a row of the trace

    def slots(self, waiting: Sequence[Job]) -> int:
        """Return how many jobs may run: one for each CPU, or all of them if that is faster."""
        cpus, most = self.node.resources.cpus, self.node.most_tasks
        if cpus < len(self.running) + len(waiting) <= most:
            seconds = [job.seconds_left for job in self.running.values()]
            if is_sharing_faster(seconds + [job.cost.seconds for job in waiting], cpus):
                return most
        return cpus

    def has_memory(self, job: Job) -> bool:
        """Return True if `job` fits. An idle node takes any job, as an estimate may be wrong."""
        used = sum(other.cost.memory for other in self.running.values())
        return not self.running or used + job.cost.memory <= self.node.resources.memory


class Scheduler:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.spans: list[Span] = []
        self._loads = [
            _NodeLoad(node, frozenset(t.identity for t in node.toolchains if not t.problem))
            for node in nodes
        ]
        self._waiting: list[tuple[Job, asyncio.Future[tuple[_NodeLoad, int]]]] = []
        self._preparing = 0
        self._timer: asyncio.TimerHandle | None = None

    @property
    def running(self) -> list[Job]:
        return [job for load in self._loads for job in list(load.running.values())]

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def seconds_left(self) -> float | None:
        """An estimate, or None until every unit is preprocessed and the work is known."""
        if self._preparing or not self._loads:
            return None
        left = [job.cost.seconds for job, _ in self._waiting]
        left += (job.seconds_left for job in self.running)
        return max([*left, sum(left) / sum(load.node.resources.cpus for load in self._loads)])

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Start no compile job during the block, so that preprocessing errors come first."""
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1
            self._wake()

    def cancel(self, owner: object) -> None:
        for job, turn in self._waiting:
            if job.owner is owner and not turn.done():
                turn.set_exception(JobCancelledError())

    async def run(self, job: Job) -> TaskResult:
        """Run a job. Retry if its node is lost, or if it ran out of memory beside other jobs."""
        while True:
            turn = asyncio.get_running_loop().create_future()
            insort(self._waiting, (job, turn), key=lambda item: (item[0].stage, -item[0].cost[0]))
            self._wake()
            load, lane = await turn
            result = await self._attempt(job, load, lane)
            if result is None:
                continue
            if not (result.failure and result.failure.kind == "memory" and job.most_beside):
                return result
            # Asking for this share of the node's memory leaves room for half as many jobs.
            share = load.node.resources.memory // ((job.most_beside + 1) // 2)
            memory = max(share, 2 * job.cost.memory, 2 * result.usage.memory)
            job.cost = job.cost._replace(memory=memory)
            log.warn(
                f"{job.cell}: {job.name} ran out of memory at "
                f"{format_size(result.usage.memory)}; trying again with fewer jobs beside it"
            )

    async def _attempt(self, job: Job, load: _NodeLoad, lane: int) -> TaskResult | None:
        result = None
        try:
            result = await load.node.run(job.work(job.cost.memory))
        except NodeLostError as error:
            if load in self._loads:
                self._loads.remove(load)
                log.warn(f"lost {load.node.name} ({error}); its units go to the other nodes")
        finally:
            del load.running[lane]
            where, when = (load.node.name, lane), (job.started, time.monotonic())
            span = Span(job.cell, job.name, job.stage, *where, *when)
            if result:
                status = result.failure.kind if result.failure else "ok"
                span = span._replace(result=status, usage=result.usage)
            self.spans.append(span)
            self._wake()
        return result

    def _wake(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._dispatch)

    def _dispatch(self) -> None:
        self._timer = None
        offered = frozenset[str]().union(*(load.identities for load in self._loads))
        waiting = [job for job, turn in self._waiting if not turn.done()]
        slots = {load: load.slots(waiting) for load in self._loads}
        free = [load for load in self._loads if len(load.running) < slots[load]]
        for job, turn in self._waiting:
            if turn.done():
                continue
            if job.toolchain not in offered:
                hint = "start such a node and build again; the units that were finished are kept"
                turn.set_exception(BuildError("no node that has its toolchain is left", hint))
            elif free and not (job.stage == Stage.COMPILE and self._preparing):
                fitting = [f for f in free if job.toolchain in f.identities and f.has_memory(job)]
                if fitting:
                    load = min(fitting, key=lambda f: len(f.running) / f.node.resources.cpus)
                    turn.set_result((load, self._start(job, load)))
                    if len(load.running) == slots[load]:
                        free.remove(load)
        self._waiting = [item for item in self._waiting if not item[1].done()]

    @staticmethod
    def _start(job: Job, load: _NodeLoad) -> int:
        lane = min(set(range(len(load.running) + 1)) - load.running.keys())
        job.started, job.most_beside = time.monotonic(), 0
        load.running[lane] = job
        for other in load.running.values():
            other.most_beside = max(other.most_beside, len(load.running) - 1)
        return lane
