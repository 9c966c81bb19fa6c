from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import InputError, MissError
from kernelpkg.files import write_atomically, writing_to
from kernelpkg.model.arch import Arch, parse_archs
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin, format_lock
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.reader import Registry
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import Spec, find_all

_ANY_ARCH = Arch(9, 0)


@click.command("lock")
@options.modules
@click.option("-o", "--output", required=True, type=click.Path(path_type=Path), help="The file.")
@options.registry
@click.option(
    "--arch", "--sm", "archs", multiple=True, metavar="ARCH", help="Cover only these GPUs."
)
@options.as_json
def command(
    modules: tuple[str, ...], output: Path, archs: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Pin the published bundles of modules, for every target.

    \b
    Example:
      kernelpkg lock topk==1.0.0 ./my_kernels --registry ./registry -o kernelpkg.lock
    """
    settings = load_settings(**flags)
    specs, gpus = find_all(modules), parse_archs(archs)
    downloader = Downloader(Cache(settings), settings, pins=None)
    if not downloader.registries:
        raise InputError("no registry is set", "pass --registry, or set KERNELPKG_REGISTRY")
    pins = [pin for spec in specs for pin in _pins_of(spec, gpus, downloader)]
    with writing_to(output):
        write_atomically(output.absolute(), format_lock(pins))
    rows = [pin._asdict() for pin in pins]
    if not as_json:
        print_table(
            ("module", "version", "target", "bundle"),
            ((pin.name, pin.version, pin.target, pin.digest[:12]) for pin in pins),
        )
    finish({"bundles": rows}, as_json)


def _pins_of(spec: Spec, gpus: Sequence[Arch], downloader: Downloader) -> list[Pin]:
    """From the first registry that has the module. Yanked bundles are left out."""
    name = spec.at(gpus[0] if gpus else _ANY_ARCH, None).name  # a provider may know it by another
    for registry in downloader.registries:
        view = downloader.view(registry, name)
        matches = [*_matches(spec, registry, view.index, gpus)] if view else []
        if view is None or not matches:
            continue
        pins = []
        for version, listing in matches:
            arch = listing.target.arch
            for yank in view.index.yanks_of([listing]):
                hit = [gpu for gpu in gpus or yank.archs if _runs(arch, gpu) and yank.covers(gpu)]
                if yank.covers(arch) or (hit and gpus):
                    log.warn(f"{name} {listing.target} is left out: {yank}")
                    break
                if hit:
                    log.warn(
                        f"{name} {listing.target} is pinned, and also runs on {hit[0]}: {yank}"
                    )
            else:
                pins.append(Pin(name, version, listing.target, listing.key, listing.digest))
        uncovered = [gpu for gpu in gpus if not any(_runs(pin.target.arch, gpu) for pin in pins)]
        if uncovered or not pins:
            scope = f" for {', '.join(map(str, uncovered))}" if uncovered else ""
            raise MissError(
                f"{registry.url} has no bundle of {spec}{scope} that is not yanked",
                "publish one with `kernelpkg build --publish`, or lock another version",
            )
        return pins
    raise MissError(
        f"no registry has a bundle of {spec}" + (" for those archs" if gpus else ""),
        "publish it with `kernelpkg build --publish`; `kernelpkg explain` shows near misses",
    )


def _matches(
    spec: Spec, registry: Registry, index: Index, gpus: Sequence[Arch]
) -> Iterator[tuple[str, Listing]]:
    for listing in index.bundles:
        if gpus and not any(_runs(listing.target.arch, gpu) for gpu in gpus):
            continue
        try:
            _, version, sources, _ = spec.at(*listing.target)
        except InputError:
            continue  # these sources do not support that target
        if sources is None:
            if version in listing.versions:
                yield version, listing
        elif listing.key == sources.key:
            inputs = registry.record(index.name, listing).inputs
            if not sources.differences(inputs):
                yield version if version in listing.versions else listing.versions[0], listing


def _runs(arch: Arch | None, gpu: Arch) -> bool:
    return arch is None or arch.runs_on(gpu)
