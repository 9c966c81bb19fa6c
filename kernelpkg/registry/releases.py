"""The rules of `kernelpkg lock`, `diff` and `yank`."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache.stale import current_bundles
from kernelpkg.errors import InputError, MissError
from kernelpkg.model import app
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.host import Target
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.yank import Yank
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.reader import Registry
from kernelpkg.registry.writer import Writer
from kernelpkg.sources.find import Spec

CHANGES = ("reused", "rebuilt", "added", "dropped")
_ANY_ARCH = Arch(9, 0)


def pins_of(
    spec: Spec, gpus: Sequence[Arch], downloader: Downloader, cpus: Sequence[str] = ()
) -> list[Pin]:
    """Return the bundles to pin for a module, or for an APP and its modules."""
    pins, apps = _own_pins(spec, gpus, downloader, cpus)
    members = {
        (pin.name, pin.version, b.requires.get("cpu")): pin.target.arch
        for b in apps
        for pin in app.members(b)
    }
    for (name, version, cpu), arch in members.items():
        its_gpus, its_cpus = [g for g in gpus if _runs(arch, g)], [c for c in cpus if c == cpu]
        pins += _own_pins(Spec(name, version), its_gpus, downloader, its_cpus)[0]
    return pins


def shipped_pins(
    spec: Spec, gpus: Sequence[Arch], downloader: Downloader, cpus: Sequence[str] = ()
) -> list[Pin]:
    """As `pins_of`, with the module's vendored bundles, and its own registry after the others."""
    assert spec.sources
    wanted, carried = spec.at(None, None), current_bundles(spec.sources)
    registries = list(downloader.registries)
    own = downloader.own_registry(wanted)
    if own and not (carried and own.store.remote and own.settings.offline):
        registries.append(own)
    for registry in registries:
        if carried:
            downloader.view(registry, spec.name)  # it may have a yank
    yanks = downloader.yanks(wanted)
    carried = [
        bundle
        for bundle in carried
        if any(_suits(bundle, *machine) for machine in product(gpus or (None,), cpus or (None,)))
        and not _is_yanked(spec.name, bundle, (y for y in yanks if y.names(bundle)), gpus)
    ]
    if not registries and (lacking := _uncovered(carried, gpus, cpus)):
        scope = f" for {', '.join(lacking)}" if gpus or cpus else ""
        message = f"{spec} has no vendored bundle{scope} that can be used, and no registry is set"
        raise MissError(message, "pass a --registry that has one, or lock other archs")
    pins = [Pin(spec.name, spec.version, b.target, b.key, b.digest) for b in carried]
    if registries:
        pins += _own_pins(spec, gpus, downloader, cpus, registries, carried)[0]
    return pins


def _own_pins(
    spec: Spec,
    gpus: Sequence[Arch],
    downloader: Downloader,
    cpus: Sequence[str],
    registries: Sequence[Registry] = (),
    carried: Sequence[Bundle] = (),
) -> tuple[list[Pin], list[Bundle]]:
    """Return a module's bundles that are not yanked, from the first registry that has any.

    Also return the records of those that are versions of an APP. No registry need have a bundle
    for a machine that one of those `carried` suits.
    """
    if not (registries := registries or downloader.registries):
        raise InputError("no registry is set", "pass --registry, or set KERNELPKG_REGISTRY")
    wanted = spec.at(gpus[0] if gpus else _ANY_ARCH, None)  # a provider may change the name
    hint = "lock another version, or other archs"
    if wanted.sources:
        first = registries[0]
        archs = *(f"--arch={gpu}" for gpu in gpus), *(f"--cpu={cpu}" for cpu in cpus[:1])
        destination = "REGISTRY" if first.store.remote else first.url
        hint = f"`{wanted.command('build', *archs, '--publish', destination)}` publishes it"
    for registry in registries:
        view = downloader.view(registry, wanted.name)
        if view is None or not (matches := [*_matches(spec, registry, view.index, gpus)]):
            continue
        yanked = view.index.yanks_by_sources()
        kept = [
            (version, listing)
            for version, listing in matches
            if any(_suits(listing, None, cpu) for cpu in cpus or (None,))
            and not _is_yanked(wanted.name, listing, yanked[listing.sources_id], gpus)
        ]
        if uncovered := _uncovered([*carried, *(listing for _, listing in kept)], gpus, cpus):
            scope = f" for {', '.join(uncovered)}" if gpus or cpus else ""
            message = f"{registry.url} has no bundle of {spec}{scope} that is not yanked"
            raise MissError(message, "publish one, or lock another version")
        pins = [Pin(wanted.name, version, b.target, b.key, b.digest) for version, b in kept]
        pinned = {pin.digest for pin in pins}
        versions = (item for item in app.newest_first(view.index) if item.digest in pinned)
        records = (registry.record(wanted.name, listing) for listing in versions)
        return pins, [record for record in records if record.is_app]
    if not _uncovered(carried, gpus, cpus):
        return [], []
    message = f"no registry has a bundle of {spec}{' for those archs' if gpus else ''}"
    raise MissError(message, downloader.suggest(wanted) or hint)


def _uncovered(
    bundles: Sequence[Listing | Bundle], gpus: Sequence[Arch], cpus: Sequence[str]
) -> list[str]:
    """Return each machine that none of these bundles suits, in words."""
    return [
        " on ".join(map(str, filter(None, machine)))
        for machine in product(gpus or (None,), cpus or (None,))
        if not any(_suits(bundle, *machine) for bundle in bundles)
    ]


class Change(NamedTuple):
    """How one module changed on one target. `old` and `new` are its versions."""

    change: str
    name: str
    target: Target
    old: str | None
    new: str | None


def compare(old: Iterable[Pin], new: Iterable[Pin]) -> list[Change]:
    cells: dict[tuple[str, Target], tuple[list[Pin], list[Pin]]] = {}
    for side, pins in enumerate((old, new)):
        for pin in pins:
            cells.setdefault((pin.name, pin.target), ([], []))[side].append(pin)

    def labels(pins: list[Pin]) -> str | None:
        return ", ".join(sorted({pin.version for pin in pins})) or None

    def change(before: list[Pin], after: list[Pin]) -> str:
        if not (before and after):
            return "added" if after else "dropped"
        reused = {pin.digest for pin in after} <= {pin.digest for pin in before}
        return "reused" if reused else "rebuilt"

    changes = (Change(change(*pins), *cell, *map(labels, pins)) for cell, pins in cells.items())
    return sorted(changes, key=lambda item: (item.name, str(item.target)))


def apply_yank(writer: Writer, name: str, yank: Yank, undo: bool) -> None:
    """Add a yank to a module's index, or with `undo`, remove it."""
    registry = writer.registry

    def change(index: Index) -> Index:
        if yank.version not in index.versions:
            known = f"published versions: {', '.join(index.versions) or 'none'}"
            hint = known if index.versions else registry.suggest(name) or known
            raise InputError(f"{name}=={yank.version} is not published there", hint)
        if undo:
            return index.without_yank(yank)
        distinct = {listing.sources_id: listing for listing in index.labelled(yank.version)}
        records = (registry.record(name, listing) for listing in distinct.values())
        return index.with_yank(functools.reduce(Yank.including, records, yank))

    registry.names()  # raises for a mistyped registry, which `update` would create
    writer.update(name, change)
    writer.finish()


def _matches(
    spec: Spec, registry: Registry, index: Index, gpus: Sequence[Arch]
) -> Iterator[tuple[str, Listing]]:
    """Yield each bundle of `spec` that runs on one of `gpus`, with the version to pin it as."""
    is_app = not (spec.version or spec.sources or spec.provider)
    for listing in app.newest_of_each(app.standing(index)) if is_app else index.bundles:
        if gpus and not any(_runs(listing.target.arch, gpu) for gpu in gpus):
            continue
        try:
            wanted = spec.at(*listing.target, listing.requires.get("cpu"))
        except InputError:
            continue  # these sources do not support that target
        is_labelled = wanted.version in listing.versions
        if is_app:
            yield str(app.number(listing.versions)), listing
        elif wanted.sources is None:
            if is_labelled:
                yield wanted.version, listing
        elif listing.key == wanted.sources.key:
            inputs = registry.record(index.name, listing).inputs
            if not wanted.sources.differences(inputs):
                yield wanted.version if is_labelled else listing.versions[0], listing


def _is_yanked(
    name: str, listing: Listing | Bundle, yanks: Iterable[Yank], gpus: Sequence[Arch]
) -> bool:
    """Return True if a yank keeps this bundle out of the lock file. Warn of each that applies."""
    arch, bundle = listing.target.arch, f"{name} {listing.target}"
    for yank in yanks:
        affected = [gpu for gpu in gpus or yank.archs if _runs(arch, gpu) and yank.covers(gpu)]
        if yank.covers(arch) or (affected and gpus):
            log.warn(f"{bundle} is left out: {yank}")
            return True
        if affected:
            log.warn(f"{bundle} is pinned, and also runs on {affected[0]}: {yank}")
    return False


def _suits(listing: Listing | Bundle, gpu: Arch | None, cpu: str | None) -> bool:
    """Return True if a bundle runs on this GPU and CPU. None stands for any."""
    on_cpu = cpu is None or listing.requires.get("cpu", cpu) == cpu
    return on_cpu and (gpu is None or _runs(listing.target.arch, gpu))


def _runs(arch: Arch | None, gpu: Arch) -> bool:
    return arch is None or arch.runs_on(gpu)
