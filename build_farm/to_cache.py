"""The destinations of a build that does not publish: the cache, or each module's own folder."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from build_farm.plan.cell import Cell, CellResult
from kernelpkg import log
from kernelpkg.cache.entry import Entry, open_entry, vendored_folders
from kernelpkg.cache.install import install, install_vendored, remove_vendored
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.stale import why_stale
from kernelpkg.errors import BuildError, FormatError
from kernelpkg.files import list_folder
from kernelpkg.model.bundle import Bundle
from kernelpkg.sources.find import Spec
from kernelpkg.sources.vendoring import sources_to_vendor, warn_of_what_wheels_lose


class ToCache:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._opened: dict[Path, Entry] = {}  # a module's cells all look in the same folder

    def find(self, cell: Cell) -> CellResult | None:
        tops = self._cache.folders_of("bundles", cell.sources.manifest.name)
        homes = (top / cell.sources.key for top in tops)
        folders = (home / name for home in homes for name in list_folder(home))
        if (entry := entry_for(cell, folders, self._opened)) is None:
            return None
        found = cell.result("cached", "already in the cache")
        return found._replace(digest=entry.bundle.digest, entry=entry)

    def deliver(self, cell: Cell, staged: Path, bundle: Bundle) -> CellResult:
        entry = install(self._cache, staged, bundle)
        if cell.host and (reason := cell.why_unusable(bundle)):
            hint = "run `kernelpkg doctor` to see why"
            if "glibcxx" in reason or "cxxabi" in reason:
                hint = (
                    "set CXX to a g++ no newer than this Python's libstdc++, such as the system's"
                )
            raise BuildError(f"it was built, but it {reason}", hint)
        return cell.result("built")._replace(digest=bundle.digest, entry=entry)

    def confirm(self, results: list[CellResult]) -> list[CellResult]:
        return results


class ToPackage:
    """Adds bundles, and then removes those of earlier sources. Other targets' bundles stay."""

    def __init__(self, specs: Sequence[Spec], dry_run: bool) -> None:
        self._modules = list(map(sources_to_vendor, specs))
        self._dry_run = dry_run

    def find(self, cell: Cell) -> CellResult | None:
        if (entry := entry_for(cell, vendored_folders(cell.sources), {})) is None:
            return None
        warn_of_what_wheels_lose(cell.sources, entry.bundle)
        found = cell.result("cached", "already vendored")
        return found._replace(digest=entry.bundle.digest, entry=entry)

    def deliver(self, cell: Cell, staged: Path, bundle: Bundle) -> CellResult:
        entry = install_vendored(Path(cell.sources.vendored), staged, bundle)
        warn_of_what_wheels_lose(cell.sources, bundle)
        return cell.result("built")._replace(digest=bundle.digest, entry=entry)

    def confirm(self, results: list[CellResult]) -> list[CellResult]:
        """Remove the stale bundles, unless the build failed: its edit may yet be undone."""
        failed = {result.name for result in results if result.error}
        for sources in (s for s in self._modules if s.manifest.name not in failed):
            stale = {f: why for f in vendored_folders(sources) if (why := why_stale(f, sources))}
            if not self._dry_run:
                remove_vendored(Path(sources.vendored), stale)
            for folder, why in stale.items():
                log.info(f"{'would remove' if self._dry_run else 'removed'} {folder}: {why}")
        return results


def entry_for(cell: Cell, folders: Iterable[Path], opened: dict[Path, Entry]) -> Entry | None:
    """Return the first whole entry in `folders` that stands for `cell`. `opened` saves reads."""
    sources = cell.sources
    for folder in folders:
        try:
            entry = opened[folder] = opened.get(folder) or open_entry(folder)
        except FormatError:
            continue
        bundle = entry.bundle
        is_same = (bundle.name, bundle.key) == (sources.manifest.name, sources.key)
        if is_same and bundle.target == cell.target and entry.parts == bundle.parts:
            unusable = cell.why_unusable(bundle) or sources.differences(bundle.inputs)
            if not unusable and not entry.damage():
                return entry
    return None
