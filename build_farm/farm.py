"""Build many cells at once. One that fails does not stop the others."""

import asyncio
import resource
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from build_farm.assemble import stage_files
from build_farm.cell_build import BuildContext, CellBuild
from build_farm.plan.cell import Cell, CellResult, Destination
from build_farm.progress import showing_progress
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.locks import exclusive
from kernelpkg.cache.scratch import build_scratch, temporary_folder
from kernelpkg.errors import KernelpkgError
from kernelpkg.files import unique_name, writing_to

# Each lock costs a file descriptor and a thread. Further cells go unlocked, which is still correct.
_MOST_LOCKS = 500


def build_cells(cells: Sequence[Cell], context: BuildContext, to: Destination) -> list[CellResult]:
    """Build `cells` and deliver them, showing progress. Return their results in order."""
    if not cells:
        return []
    with showing_progress(context.scheduler, len(cells)) as report, ExitStack() as stack:
        stack.callback(context.history.save)
        top = stack.enter_context(build_scratch(context.cache))
        locks = _lock(cells, context.cache, stack)

        async def build_one(cell: Cell) -> CellResult:
            try:
                with writing_to(top), temporary_folder(top / unique_name()) as folder:
                    result = await _build(cell, context, to, folder)
            except KernelpkgError as error:
                result = cell.failed(error)
            locks[_lock_name(cell)].close()
            report(result)
            return result

        async def build_all() -> list[CellResult]:
            return await asyncio.gather(*map(build_one, cells))

        return asyncio.run(build_all())


async def _build(cell: Cell, context: BuildContext, to: Destination, folder: Path) -> CellResult:
    staged = folder / "bundle"
    with context.scheduler.preparing():
        # Another process may have built it while this one waited for the lock.
        if found := await asyncio.to_thread(to.find, cell):
            return found
        if cell.toolchain:
            build = CellBuild(cell, context, folder)
            await build.prepare()
    if cell.toolchain is None:
        bundle = await asyncio.to_thread(stage_files, cell.sources, cell.target, staged)
        return await asyncio.to_thread(to.deliver, cell, staged, bundle)
    result = await asyncio.to_thread(to.deliver, cell, staged, await build.finish(staged))
    return result._replace(
        reason=f"compiled {build.compiled} of {len(build.units)} units",
        units=len(build.units),
        compiled=build.compiled,
        hunks=build.checkout.patched.hunks,
    )


def _lock(cells: Sequence[Cell], cache: Cache, stack: ExitStack) -> dict[str, ExitStack]:
    """Lock the cells, in sorted order so that two builds never wait for each other."""
    names = {_lock_name(cell): str(cell) for cell in cells}
    locks = {name: stack.enter_context(ExitStack()) for name in sorted(names)}
    most = min(_MOST_LOCKS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)
    for name in sorted(names)[:most]:
        locks[name].enter_context(exclusive(cache, name, f"building {names[name]}"))
    return locks


def _lock_name(cell: Cell) -> str:
    return f"build {cell} {cell.sources.key}"
