"""`kernelpkg build`"""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import click

from build_farm.destinations import Destination, ToCache, ToRegistry
from build_farm.farm import Farm
from build_farm.patching.series import apply_patches
from build_farm.plan.cell import Cell, CellResult
from build_farm.plan.matrix import Matrix, Shard, make_plan
from build_farm.progress import showing_progress
from build_farm.schedule.node import LocalNode, Node
from build_farm.schedule.trace import trace_of
from build_farm.toolchains.find import find_toolchains
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, plain, print_table
from kernelpkg.errors import InputError, KernelpkgError
from kernelpkg.files import writing_to
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.arch import parse_archs, parse_cudas
from kernelpkg.model.names import check_version
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import find_all


def _shard(_ctx: click.Context, _param: click.Parameter, text: str | None) -> Shard:
    try:
        return Shard() if text is None else Shard.parse(text)
    except InputError as error:
        raise click.BadParameter(f"{error.message}; {error.hint}") from None


@click.command("build")
@options.modules
@options.arch
@click.option(
    "--cuda",
    "--cuda-version",
    "cuda",
    multiple=True,
    metavar="VERSION",
    help="A CUDA release to build with. Repeatable.",
)
@click.option("--publish", metavar="REGISTRY", help="Put the bundles here, and not in the cache.")
@options.key
@click.option("--label", metavar="VERSION", help="Use this version in place of each manifest's.")
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Run up to N compilers on each machine.  [default: its CPUs]",
)
@click.option("--ray", metavar="ADDRESS", help="Compile on this Ray cluster: HOST:PORT, or auto.")
@click.option("--shard", metavar="I/N", callback=_shard, help="Build the Ith of N parts, from 1.")
@click.option(
    "--trace",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a timeline that Perfetto opens.",
)
@options.dry_run
@options.as_json
def command(
    modules: tuple[str, ...],
    arch: tuple[str, ...],
    cuda: tuple[str, ...],
    publish: str | None,
    keys: tuple[str, ...],
    label: str | None,
    jobs: int | None,
    ray: str | None,
    shard: Shard,
    trace: Path | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compile modules for any GPU archs and CUDA releases.

    No GPU is needed. The archs are those given here, or else the manifest's, or else this
    machine's. With no MODULE, the built-in modules are built.

    \b
    Example:
      kernelpkg build examples/scale
      kernelpkg build topk --arch 9.0a,10.0f --cuda 13.0 --publish ./registry
    """
    if publish == "" or (keys and not publish):
        raise click.UsageError("--publish needs a registry, and --key needs --publish")
    settings = load_settings()
    cache = Cache(settings)
    matrix = Matrix(
        find_all(modules),
        parse_archs(arch),
        parse_cudas(cuda),
        lambda: find_hosts(settings),
        shard,
        None if label is None else check_version(label),
        settings.cuda,
    )
    with ExitStack() as stack:
        destination: Destination = ToCache(cache)
        if publish:
            from build_farm.publish import Publisher  # brings the registries' clients

            publisher = Publisher(publish, settings, keys, dry_run)
            if not dry_run:
                stack.callback(publisher.finish)
            destination = ToRegistry(publisher, dry_run)

        nodes = _nodes(stack, ray, jobs, cache, settings)
        toolchains = [toolchain for node in nodes for toolchain in node.toolchains]
        plan = make_plan(matrix, toolchains, destination)
        cells = [item for item in plan if isinstance(item, Cell)]
        farm = Farm(cache, nodes, destination)
        statuses = map(_foresee, cells) if dry_run else iter(_build(farm, cells, trace))
        results = [next(statuses) if isinstance(item, Cell) else item for item in plan]
    if not as_json:
        _print(results)
    errors = [result.error for result in results if result.error]
    finish({"cells": [result.to_json() for result in results]}, as_json, errors)


def _nodes(
    stack: ExitStack, ray: str | None, jobs: int | None, cache: Cache, settings: Settings
) -> Sequence[Node]:
    if ray is None:
        return [stack.enter_context(LocalNode(cache, find_toolchains(cache), jobs))]
    from build_farm.schedule.cluster import cluster_nodes  # brings Ray

    return stack.enter_context(cluster_nodes(ray, jobs, settings))


def _build(farm: Farm, cells: Sequence[Cell], trace: Path | None) -> list[CellResult]:
    def write_trace() -> None:
        if trace:
            with writing_to(trace):
                trace.write_text(json.dumps(trace_of(farm.scheduler.spans)))

    write_trace()  # so that a bad path is an error now, and not in an hour
    try:
        with showing_progress(farm.scheduler, len(cells)) as report:
            return farm.build(cells, report) if cells else []
    finally:
        write_trace()


def _foresee(cell: Cell) -> CellResult:
    """Patches are tried, since whether they still apply is what an upgrade hangs on."""
    result = cell.result("planned", "not built yet")
    try:
        patched = apply_patches(cell.sources)
        patched.check()
    except KernelpkgError as error:
        return cell.failed(error)
    return result._replace(hunks=patched.hunks)


def _print(results: Sequence[CellResult]) -> None:
    print_table(
        ("module", "version", "target", "compiler", "state", "detail"),
        ((r.name, r.version, r.target, r.compiler, r.state, r.reason) for r in results),
    )
    for line in dict.fromkeys(f"{r.name}: {hunk}" for r in results for hunk in r.hunks):
        click.echo(plain(line))
