"""The destination of a build that does not publish: this machine's cache."""

from pathlib import Path

from build_farm.plan.cell import Cell, CellResult
from kernelpkg.cache.entry import Entry, open_entry
from kernelpkg.cache.install import install
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError, FormatError
from kernelpkg.files import list_folder
from kernelpkg.model.bundle import Bundle


class ToCache:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._opened: dict[Path, Entry] = {}  # a module's cells all look in the same folder

    def find(self, cell: Cell) -> CellResult | None:
        sources = cell.sources
        for top in self._cache.folders_of("bundles", sources.manifest.name):
            home = top / sources.key
            for name in list_folder(home):
                try:
                    entry = self._opened.get(home / name) or open_entry(home / name)
                except FormatError:
                    continue
                bundle = self._opened.setdefault(entry.path, entry).bundle
                if bundle.target != cell.target or entry.parts != bundle.parts:
                    continue
                unusable = cell.why_unusable(bundle) or sources.differences(bundle.inputs)
                if not unusable and not entry.damage():
                    found = cell.result("cached", "already in the cache")
                    return found._replace(digest=bundle.digest, entry=entry)
        return None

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
