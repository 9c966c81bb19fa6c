"""Choose the bundles that `lock` pins. `mirror` copies the same ones, and `diff` compares them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.cache.stale import current_bundles
from kernelpkg.errors import InputError, MissError
from kernelpkg.model import app
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.yank import Yank
from kernelpkg.registry.download import Downloader
from kernelpkg.registry.reader import Registry
from kernelpkg.sources import shipped
from kernelpkg.sources.find import Spec, Wanted

_ANY_ARCH = Arch(9, 0)


class Machines(NamedTuple):
    """The GPUs and CPUs to pin bundles for. An empty list stands for all that have a bundle."""

    gpus: Sequence[Arch] = ()
    cpus: Sequence[str] = ()

    def each(self) -> Iterator[tuple[Arch | None, str | None]]:
        return product(self.gpus or (None,), self.cpus or (None,))

    def can_use(self, bundle: Listing | Bundle) -> bool:
        return any(_suits(bundle, *machine) for machine in self.each())

    def lacking(self, bundles: Sequence[Listing | Bundle]) -> str | None:
        """Return None if each machine can use one of these, or else words to end a message with."""
        left = [m for m in self.each() if not any(_suits(bundle, *m) for bundle in bundles)]
        words = ", ".join(" on ".join(map(str, filter(None, machine))) for machine in left)
        return (words and f" for {words}") if left else None


def pins_of(
    spec: Spec, machines: Machines, downloader: Downloader, with_yanked: bool = False
) -> list[Pin]:
    """Return a module's vendored bundles, and those of the first registry that has any.

    Raise if a machine is left with none. Of an APP, this returns only the versions.
    """
    wanted = spec.at(next(iter(machines.gpus), _ANY_ARCH), None)  # a provider may change the name
    vendored = current_bundles(spec.sources) if spec.sources and shipped.is_shipped(spec) else []
    registries = list(downloader.registries)
    own = downloader.own_registry(wanted) if shipped.is_shipped(spec) else None
    if own and not (vendored and own.store.remote and own.settings.offline):
        registries.append(own)

    def is_kept(bundle: Listing | Bundle, yanks: Iterable[Yank]) -> bool:
        return machines.can_use(bundle) and (
            with_yanked or not _is_yanked(wanted.name, bundle, yanks, machines.gpus)
        )

    if vendored:
        for registry in registries:
            downloader.view(registry, wanted.name)  # it may have a yank
        yanks = downloader.yanks(wanted)
        vendored = [b for b in vendored if is_kept(b, (yank for yank in yanks if yank.names(b)))]
    found: list[tuple[str, Listing | Bundle]] = [(spec.version, bundle) for bundle in vendored]
    source = None
    for registry in registries:
        view = downloader.view(registry, wanted.name)
        if view and (matches := list(_matches(spec, registry, view.index, machines.gpus))):
            source, yanked = registry, view.index.yanks_by_sources()
            found += (
                (v, bundle) for v, bundle in matches if is_kept(bundle, yanked[bundle.sources_id])
            )
            break
    if (scope := machines.lacking([bundle for _, bundle in found])) is None:
        return [Pin(wanted.name, version, b.target, b.key, b.digest) for version, b in found]
    if source:
        message = f"{source.url} has no bundle of {spec}{scope} that is not yanked"
        raise MissError(message, "publish one, or lock another version")
    if registries:
        message = f"no registry has a bundle of {spec}{' for those archs' if machines.gpus else ''}"
        raise MissError(
            message, downloader.suggest(wanted) or _hint(wanted, machines, registries[0])
        )
    if shipped.is_shipped(spec):
        message = f"{spec} has no vendored bundle{scope} that can be used, and no registry is set"
        raise MissError(message, "pass a --registry that has one, or lock other archs")
    raise InputError("no registry is set", "pass --registry, or set KERNELPKG_REGISTRY")


def _hint(wanted: Wanted, machines: Machines, registry: Registry) -> str:
    if not wanted.sources:
        return "lock another version, or other archs"
    flags = [f"--arch={gpu}" for gpu in machines.gpus] + [f"--cpu={c}" for c in machines.cpus[:1]]
    destination = "REGISTRY" if registry.store.remote else registry.url
    return f"`{wanted.command('build', *flags, '--publish', destination)}` publishes it"


def _matches(
    spec: Spec, registry: Registry, index: Index, gpus: Sequence[Arch]
) -> Iterator[tuple[str, Listing | Bundle]]:
    """Yield each bundle of `spec` that runs on one of `gpus`, with the version to pin it as.

    A numbered one comes as its record, which tells if it is an APP. Where every version of an APP
    is yanked, the newest come all the same, so that the caller learns of their yanks.
    """

    def usable(listings: Iterable[Listing]) -> list[Listing]:
        return list(filter(Machines(gpus).can_use, listings))

    numbered = usable(app.newest_first(index))
    if not (spec.version or spec.sources or spec.provider):
        for listing in app.newest_of_each(usable(app.standing(index)) or numbered):
            yield str(app.number(listing.versions)), registry.record(index.name, listing)
        return
    for listing in usable(index.bundles):
        try:
            wanted = spec.at(*listing.target, listing.requires.get("cpu"))
        except InputError:
            continue  # these sources do not support that target
        is_labelled = wanted.version in listing.versions
        if wanted.sources is None:
            if is_labelled:
                bundle = registry.record(index.name, listing) if listing in numbered else listing
                yield wanted.version, bundle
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
        affected = [g for g in gpus or yank.archs if _suits(listing, g, None) and yank.covers(g)]
        if yank.covers(arch) or (affected and gpus):
            log.warn(f"{bundle} is left out: {yank}")
            return True
        if affected:
            log.warn(f"{bundle} is pinned, and also runs on {affected[0]}: {yank}")
    return False


def _suits(bundle: Listing | Bundle, gpu: Arch | None, cpu: str | None) -> bool:
    """Return True if a bundle can be used on this GPU and CPU. None stands for any."""
    if cpu and bundle.requires.get("cpu", cpu) != cpu:
        return False
    if gpu is None or (arch := bundle.target.arch) is None:
        return True
    if isinstance(bundle, Bundle) and bundle.is_app:  # one from a 10.0 GPU is not for a 10.3
        return arch.capability == gpu.capability
    return arch.runs_on(gpu)
