"""Publish bundles to a registry."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from threading import Lock

from build_farm.plan.cell import Cell, CellResult
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.errors import KernelpkgError
from kernelpkg.model import refs
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.host import Target
from kernelpkg.model.identity import recipe_differences
from kernelpkg.model.index import Index, Listing
from kernelpkg.registry import blobs, open_registry
from kernelpkg.registry.batch import open_writer
from kernelpkg.registry.writer import used_label
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources


class Publisher:
    """Call `find` for each bundle, then `label` if it is there or `publish`, and last `finish`."""

    def __init__(
        self, url: str, settings: Settings, key_files: Sequence[str] = (), dry_run: bool = False
    ) -> None:
        self._registry = open_registry(url, settings)
        self._writer = open_writer(self._registry, key_files)
        self._cache = Cache(settings)
        self._indexes: dict[str, Index] = {}
        self._updated: set[str] = set()
        self._dry_run = dry_run
        self._is_new = not self._writer.prepare(create=not dry_run)

    def find(
        self,
        sources: Sources,
        target: Target,
        objection: Callable[[Bundle], str | None] = lambda _bundle: None,
        cpu: str | None = None,
    ) -> Listing | None:
        """Return a listing of these sources for `target`, under any label, with no `objection`.

        Raise if the label is taken by other sources, so that nothing is compiled in vain.
        """
        name, version = sources.manifest.name, sources.manifest.version
        index = self._index(name)
        for listing in sorted(index.bundles, key=lambda item: version not in item.versions):
            if (listing.key, listing.target) == (sources.key, target):
                if not self._registry.holds(listing):
                    url = self._registry.url
                    log.warn_once(f"{name} {target} is damaged at {url}, and is built again")
                    return None
                published = self._registry.record(name, listing)
                if not (objection(published) or sources.differences(published.inputs)):
                    return listing
        for listing in {item.sources_id: item for item in index.labelled(version)}.values():
            published = self._registry.record(name, listing)
            if differences := _source_differences(published, sources, target, cpu):
                raise used_label(name, version, differences)
        return None

    def label(self, sources: Sources, listing: Listing) -> None:
        """Add the manifest's version, and these keys' signatures, to a listing from `find`."""
        name, version = sources.manifest.name, sources.manifest.version
        if not self._dry_run and (version not in listing.versions or name not in self._updated):
            self._list(self._registry.record(name, listing), listing._replace(versions=(version,)))

    def publish(self, staged: Path, bundle: Bundle, version: str) -> Listing:
        """Upload the bundle's files from `staged`, which is left as it is, and list the bundle."""
        self._writer.check_label(self._index(bundle.name).labelled(version), version, bundle)
        with scratch(self._cache) as work:
            listing, files = blobs.pack(staged, bundle, version, work)
            self._writer.upload(files)
        self._list(bundle, listing)
        return listing

    def settle(self) -> dict[str, KernelpkgError]:
        """Write what was held back for one commit. Return the error of each module that failed."""
        return self._writer.settle()

    def finish(self) -> None:
        if not self._dry_run:
            self._writer.finish()

    def _index(self, name: str) -> Index:
        if name not in self._indexes:
            envelope = None if self._is_new else self._writer.current(name)
            self._indexes[name] = envelope.index if envelope else Index(name)
        return self._indexes[name]

    def _list(self, bundle: Bundle, listing: Listing) -> None:
        def add(index: Index) -> Index:
            (version,) = listing.versions
            self._writer.check_label(index.labelled(version), version, bundle)
            yanks = (y.including(bundle) if y.version == version else y for y in index.yanks)
            return index.with_listing(listing)._replace(yanks=tuple(yanks))

        self._writer.update(bundle.name, add)
        self._updated.add(bundle.name)


class ToRegistry:
    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._locks: defaultdict[str, Lock] = defaultdict(Lock)  # for each module's index

    def find(self, cell: Cell) -> CellResult | None:
        manifest = cell.sources.manifest
        with self._locks[manifest.name]:
            listing = self._publisher.find(cell.sources, cell.target, cell.why_unusable, cell.cpu)
            if listing is None:
                return None
            self._publisher.label(cell.sources, listing)
        reason = "already published"
        if manifest.version not in listing.versions:
            reason += f" as {listing.versions[0]}; only the label {manifest.version} is new"
        return cell.result("published", reason)._replace(digest=listing.digest)

    def deliver(self, cell: Cell, staged: Path, bundle: Bundle) -> CellResult:
        with self._locks[bundle.name]:
            self._publisher.publish(staged, bundle, cell.sources.manifest.version)
        return cell.result("built")._replace(digest=bundle.digest)

    def confirm(self, results: list[CellResult]) -> list[CellResult]:
        failures = self._publisher.settle()
        return [
            result._replace(state="failed", digest=None).with_error(failures[result.name])
            if result.digest and result.name in failures
            else result
            for result in results
        ]


def _source_differences(
    published: Bundle, sources: Sources, target: Target, cpu: str | None
) -> list[str]:
    """Return what `model.index.rebinding` will find, as far as is known before compiling."""
    if published.recipe.get("generated") and sources.manifest.generated:
        slot = published.target, published.recipe.get("requires")
        is_other_cpu = cpu and published.requires.get("cpu") != cpu
        if is_other_cpu or slot != (target, sources.recipe.get("requires")):
            files = published.inputs.files
            shared = {ref: files[ref] for ref in files if refs.split(ref)[0] != refs.OWN}
            return sources.changed_files(shared)
    changes = recipe_differences(published.recipe, sources.recipe)
    return changes or sources.differences(published.inputs)
