"""Building on this machine, for its own hosts: what `prewarm` and the background job do."""

from collections.abc import Sequence

from build_farm.destinations import ToCache
from build_farm.farm import Farm
from build_farm.plan.cell import Cell, CellResult
from build_farm.plan.matrix import cell_for_host
from build_farm.progress import showing_progress
from build_farm.schedule.node import LocalNode
from build_farm.toolchains.find import find_toolchains
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError, KernelpkgError
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources


def build_for_hosts(
    wants: Sequence[tuple[Sources, Host]], cache: Cache, settings: Settings, *, retry_failed: bool
) -> list[Entry | KernelpkgError]:
    """Build each module for its host, into the cache. Gives one result for each want.

    Without `retry_failed`, a compile error is reported from memory until its inputs change.
    """
    compiles = any(sources.manifest.kind != "files" for sources, _ in wants)
    toolchains = find_toolchains(cache) if compiles else []
    planned: list[Cell | KernelpkgError] = []
    for sources, host in wants:
        try:
            planned.append(cell_for_host(sources, host, toolchains))
        except KernelpkgError as error:
            planned.append(BuildError(f"{sources.manifest.name}: {error.message}", error.hint))
    cells = [cell for cell in planned if isinstance(cell, Cell)]
    results: list[CellResult] = []
    if cells:
        with LocalNode(cache, toolchains, is_background=True) as node:
            farm = Farm(cache, [node], ToCache(cache), retry_failed)
            with showing_progress(farm.scheduler, len(cells)) as report:
                results = farm.build(cells, report)
    built = (result.error or result.entry for result in results)
    return [_certain(next(built)) if isinstance(cell, Cell) else cell for cell in planned]


def _certain(outcome: Entry | KernelpkgError | None) -> Entry | KernelpkgError:
    assert outcome is not None  # a cell for the cache either fails or has an entry
    return outcome
