"""Run a build: of a matrix for `kernelpkg build`, or of missing modules for this machine."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from build_farm.cell_build import BuildContext
from build_farm.farm import build_cells
from build_farm.patching.series import apply_patches
from build_farm.plan.cell import Cell, CellResult, Destination
from build_farm.plan.matrix import Matrix, cell_for_host, make_plan
from build_farm.schedule.node import LocalNode, Node
from build_farm.schedule.trace import tracing
from build_farm.to_cache import ToCache, ToPackage
from build_farm.toolchains.find import find_toolchains, toolchains_for_build, warn_if_passed_over
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError, KernelpkgError
from kernelpkg.model.host import Host
from kernelpkg.model.platform import Platform
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources


class BuildOptions(NamedTuple):
    """The options of `kernelpkg build` that say where and how to build."""

    publish: str | None
    keys: Sequence[str]
    jobs: int | None
    ray: str | None
    trace: Path | None
    dry_run: bool
    vendor: bool = False


def build(matrix: Matrix, options: BuildOptions, settings: Settings) -> list[CellResult]:
    """Build each cell of `matrix` that its destination lacks. Return a result for every cell."""
    cache = Cache(settings)
    with (
        _destination(matrix, options, cache, settings) as to,
        _nodes(options, matrix.platform, cache, settings) as nodes,
    ):
        toolchains = [toolchain for node in nodes for toolchain in node.toolchains]
        plan = make_plan(matrix, toolchains, to)
        if cells := [item for item in plan if isinstance(item, Cell)]:
            warn_if_passed_over(toolchains)
        if options.dry_run:
            results = [_dry_run(cell) for cell in cells]
        else:
            context = BuildContext(cache, nodes)
            with tracing(context.scheduler.spans, options.trace):
                results = build_cells(cells, context, to)
        return to.confirm([results.pop(0) if isinstance(item, Cell) else item for item in plan])


def build_for_hosts(
    wants: Sequence[tuple[Sources, Host]], cache: Cache, settings: Settings, *, retry_failed: bool
) -> list[Entry | KernelpkgError]:
    """Build each module for its host, into the cache. Return an entry or an error for each.

    Without `retry_failed`, a saved compile error is returned until its inputs change.
    """
    compiles = any(sources.manifest.kind != "files" for sources, _ in wants)
    toolchains = find_toolchains(cache) if compiles else []
    plan: list[Cell | KernelpkgError] = []
    for sources, host in wants:
        try:
            plan.append(cell_for_host(sources, host, toolchains))
        except KernelpkgError as error:
            plan.append(BuildError(f"{sources.manifest.name}: {error.message}", error.hint))
    built: list[Entry | KernelpkgError] = []
    if cells := [item for item in plan if isinstance(item, Cell)]:
        warn_if_passed_over(toolchains)
        # An engine cannot start without the modules that its JIT generates.
        is_urgent = all(cell.sources.manifest.generated for cell in cells)
        with LocalNode(cache, toolchains, is_background=True, shares_cpus=is_urgent) as node:
            results = build_cells(cells, BuildContext(cache, [node], retry_failed), ToCache(cache))
        built = [either for result in results if (either := result.error or result.entry)]
    return [built.pop(0) if isinstance(item, Cell) else item for item in plan]


@contextmanager
def _destination(
    matrix: Matrix, options: BuildOptions, cache: Cache, settings: Settings
) -> Iterator[Destination]:
    if not options.publish:
        yield ToPackage(matrix.specs, options.dry_run) if options.vendor else ToCache(cache)
        return
    from build_farm.publish import Publisher, ToRegistry  # slow: it imports the HTTP client

    publisher = Publisher(options.publish, settings, options.keys, options.dry_run)
    try:
        yield ToRegistry(publisher)
    finally:
        publisher.finish()


@contextmanager
def _nodes(
    options: BuildOptions, platform: Platform, cache: Cache, settings: Settings
) -> Iterator[Sequence[Node]]:
    if options.ray is None:
        with LocalNode(cache, toolchains_for_build(cache, platform), options.jobs) as node:
            yield [node]
    else:
        from build_farm.schedule.cluster import cluster_nodes  # slow: it imports Ray

        with cluster_nodes(options.ray, options.jobs, settings, platform) as nodes:
            yield nodes


def _dry_run(cell: Cell) -> CellResult:
    """Try only the cell's patches, to show whether they still apply after an upgrade."""
    try:
        hunks = apply_patches(cell.sources).hunks
    except KernelpkgError as error:
        return cell.failed(error)
    return cell.result("planned", "not built yet")._replace(hunks=hunks)
