"""`kernelpkg build`"""

import re
from collections.abc import Sequence
from pathlib import Path

import click

from build_farm.build import BuildOptions, build
from build_farm.plan.cell import CellResult
from build_farm.plan.matrix import Matrix, Shard
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.arch import parse_archs, parse_cudas, ptx_error
from kernelpkg.model.names import check_version
from kernelpkg.model.platform import Platform
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find_all
from kernelpkg.sources.recorded import check_recorded
from kernelpkg.sources.vendoring import as_shipped
from kernelpkg.text import plain


def _shard(_ctx: click.Context, _param: click.Parameter, text: str) -> Shard:
    match = re.fullmatch(r"\s*([0-9]{1,6})\s*/\s*([0-9]{1,6})\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise click.BadParameter(f"{text!r} is not a shard; write I/N with 1 <= I <= N, as in 1/4")
    return Shard(int(match[1]), int(match[2]))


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
@click.option(
    "--torch",
    multiple=True,
    metavar="VERSION|PATH",
    help="For extensions: a torch, by its version or its environment. Repeatable.",
)
@options.cpu
@options.glibc
@click.option("--publish", metavar="REGISTRY", help="Put the bundles here, and not in the cache.")
@options.key
@click.option(
    "--vendor", is_flag=True, help="Put the bundles beside each manifest, to ship in a package."
)
@click.option("--label", metavar="VERSION", help="Use this version in place of each manifest's.")
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 4096),
    metavar="N",
    help="Run up to N compilers on each machine.  [default: its CPUs]",
)
@click.option("--ray", metavar="ADDRESS", help="Compile on this Ray cluster: HOST:PORT, or auto.")
@click.option(
    "--shard",
    metavar="I/N",
    default="1/1",
    callback=_shard,
    help="Build the Ith of N parts, from 1.",
)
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
    torch: tuple[str, ...],
    cpu: str | None,
    glibc: str | None,
    publish: str | None,
    keys: tuple[str, ...],
    vendor: bool,
    label: str | None,
    jobs: int | None,
    ray: str | None,
    shard: Shard,
    trace: Path | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Compile modules for any GPU archs, CUDA releases and CPU.

    No GPU is needed. The archs are those given here, or else the manifest's, or else this
    machine's. With no MODULE, the built-in modules are built.

    \b
    Example:
      kernelpkg build examples/scale
      kernelpkg build topk --arch 9.0a,10.0f --cuda 13.0 --publish ./registry
      kernelpkg build src/mylib/kernels --vendor
      kernelpkg build examples/saxpy --arch 10.0 --cpu aarch64 --glibc 2.28
    """
    if publish == "" or (keys and not publish):
        raise click.UsageError("--publish needs a registry, and --key needs --publish")
    if vendor and (publish or label is not None):
        raise click.UsageError("--vendor cannot go with --publish or --label; run each by itself")
    if vendor and not modules:
        raise click.UsageError("--vendor needs a MODULE")
    if error := ptx_error(arch):
        raise error
    settings = load_settings()
    specs = find_all(modules)
    if vendor and not dry_run:
        specs = list(map(as_shipped, specs))
    for spec in specs:
        check_recorded(spec, label, bool(publish))
    matrix = Matrix(
        specs,
        parse_archs(arch),
        parse_cudas(cuda),
        lambda: find_hosts(settings),
        shard,
        None if label is None else check_version(label),
        settings.cuda,
        Platform(cpu, glibc),
        torch,
        Cache(settings).layers,
    )
    how = BuildOptions(publish, keys, jobs, ray, trace, dry_run, vendor)
    results = build(matrix, how, settings)
    if not as_json:
        _print(results)
    errors = [result.error for result in results if result.error]
    finish({"cells": [result.to_json() for result in results]}, as_json, errors)


def _print(results: Sequence[CellResult]) -> None:
    print_table(
        ("module", "version", "target", "compiler", "state", "detail"),
        ((r.name, r.version, r.built_for, r.compiler, r.state, r.reason) for r in results),
    )
    for line in dict.fromkeys(f"{r.name}: {hunk}" for r in results for hunk in r.hunks):
        click.echo(plain(line))
