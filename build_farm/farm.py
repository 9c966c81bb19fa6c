"""Building many cells at once. One that fails does not stop the others."""

import asyncio
import resource
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from build_farm.cell_build import BuildContext, CellBuild
from build_farm.compile.unit_cache import UnitCache
from build_farm.destinations import Destination
from build_farm.files import stage_files
from build_farm.plan.cell import Cell, CellResult
from build_farm.schedule.history import History
from build_farm.schedule.node import Node
from build_farm.schedule.scheduler import Scheduler
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.locks import exclusive
from kernelpkg.cache.scratch import scratch
from kernelpkg.errors import KernelpkgError
from kernelpkg.files import writing_to

# Each lock costs a file descriptor and a thread. A plan larger than this has its machine to itself.
_MOST_LOCKS = 500


class Farm:
    def __init__(
        self,
        cache: Cache,
        nodes: Sequence[Node],
        destination: Destination,
        retry_failed: bool = True,
    ) -> None:
        self.scheduler = Scheduler(nodes)
        self._context = BuildContext(self.scheduler, UnitCache(cache), History(cache), cache)
        self._cache = cache
        self._destination = destination
        self._retry_failed = retry_failed

    def build(
        self, cells: Sequence[Cell], report: Callable[[CellResult], None] = lambda _result: None
    ) -> list[CellResult]:
        """A result for each cell. `report` hears of each as it ends."""
        with ExitStack() as stack:
            stack.callback(self._context.history.save)
            top = stack.enter_context(scratch(self._cache))
            locks = self._lock(cells, stack)

            async def build_one(cell: Cell) -> CellResult:
                try:
                    with writing_to(self._cache.writable), TemporaryDirectory(dir=top) as folder:
                        result = await self._build(cell, Path(folder))
                except KernelpkgError as error:
                    result = cell.failed(error)
                locks[_resource(cell)].close()
                report(result)
                return result

            return _run_all([build_one(cell) for cell in cells])

    def _lock(self, cells: Sequence[Cell], stack: ExitStack) -> dict[str, ExitStack]:
        """Take the locks in one order, so that two builds never wait for each other."""
        names = {_resource(cell): str(cell) for cell in cells}
        locks = {name: stack.enter_context(ExitStack()) for name in sorted(names)}
        most = min(_MOST_LOCKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
        for name in sorted(names)[:most]:
            locks[name].enter_context(exclusive(self._cache, name, f"building {names[name]}"))
        return locks

    async def _build(self, cell: Cell, folder: Path) -> CellResult:
        staged = folder / "bundle"
        with self.scheduler.preparing():
            # Another process may have built it, or failed to, while this one waited for the lock.
            if found := await asyncio.to_thread(self._destination.find, cell):
                return found
            if cell.toolchain:
                build = CellBuild(cell, self._context, folder)
                if not self._retry_failed and (error := build.earlier_failure()):
                    raise error
                await build.prepare()
        if cell.toolchain is None:
            bundle = await asyncio.to_thread(stage_files, cell.sources, cell.target, staged)
            return await asyncio.to_thread(self._destination.deliver, cell, staged, bundle)
        bundle = await build.finish(staged)
        result = await asyncio.to_thread(self._destination.deliver, cell, staged, bundle)
        return result._replace(
            reason=f"compiled {build.compiled} of {len(build.units)} units",
            units=len(build.units),
            compiled=build.compiled,
            hunks=build.checkout.patched.hunks,
        )


def _resource(cell: Cell) -> str:
    return f"build {cell} {cell.sources.key}"


def _run_all(builds: list[Coroutine[Any, Any, CellResult]]) -> list[CellResult]:
    async def gather() -> list[CellResult]:
        return await asyncio.gather(*builds)

    return asyncio.run(gather())
