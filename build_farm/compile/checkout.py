"""Give one build its view of a module's sources: apply the patches, and detect edits."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from build_farm.compile.inputs import merge
from build_farm.compile.tree import Collector, Tree
from build_farm.patching.series import absent_file, apply_patches
from kernelpkg.cache.scratch import time_in
from kernelpkg.errors import BuildError
from kernelpkg.files import unique_name
from kernelpkg.model import refs
from kernelpkg.model.identity import Absent, Inputs, summarise
from kernelpkg.sources.local import Sources


class SourcesChangedError(BuildError):
    """A file changed during the build, so the bundle's record of it might be wrong."""


class Checkout:
    """Compilers read `view`. It is `sources` itself, or a patched copy that `tree` lists."""

    def __init__(self, sources: Sources, scratch: Path, cache: Path) -> None:
        self.sources = self.view = sources
        self.tree: Tree | None = None
        self._cache, self._cache_device = cache, os.stat(cache).st_dev
        self._started = {device: self._now(device) for device in (None, self._cache_device)}
        self._copies: dict[str, str] = {}
        self.patched = apply_patches(sources)
        if self.patched.contents:
            (top := scratch / unique_name()).mkdir()
            for path, content in self.patched.contents.items():
                self._copies[path] = copy = f"{top}/{len(self._copies)}"
                Path(copy).write_bytes(content or b"")
            collector = Collector(cache, self.patched.contents)
            collector.add_module(sources)
            self.tree = collector.tree(sources.roots)
            self.view = sources._replace(roots=self.tree.create_copy(top / "tree", self.content_of))

    def content_of(self, path: str) -> str:
        """Return the file to read for `path`: its patched copy, or else `path` itself."""
        return self._copies.get(path, path)

    def check(self, seen: Inputs) -> None:
        """Raise unless the inputs that a compiler saw, on any node, match the files here now."""
        self._raise_if_changed([*self.view.differences(seen), *self._touched(seen)])
        for ref in seen.files if self._copies else ():
            if os.path.realpath(self.view.locate(ref)) in self._copies:
                raise BuildError(
                    f"{ref} is patched, but an #include finds the original by its absolute path",
                    "include it by a relative path",
                )

    def final_inputs(self, seen: Inputs) -> Inputs:
        """Check `seen` once more, and return the inputs to record: the files before any patch."""
        self.check(seen)
        inputs = merge([self._unpatched(seen), self.patched.inputs])
        named = self.sources.changed_files(self.sources.digests)
        self._raise_if_changed([*named, *self.sources.differences(inputs), *self._touched(inputs)])
        return inputs

    def _unpatched(self, seen: Inputs) -> Inputs:
        if not self._copies:
            return seen
        originals = {self._real(ref): digest for ref, digest in self.patched.inputs.files.items()}
        files = {}
        absent = []
        for ref, digest in seen.files.items():
            if (real := self._real(ref)) not in self._copies or real in originals:
                files[ref] = originals.get(real, digest)
            else:
                absent.append(absent_file(ref))
        deleted = {path for path, content in self.patched.contents.items() if content is None}
        for folders, names in seen.absent:
            if not deleted:
                absent.append(Absent(folders, names))
            for folder in folders if deleted else ():
                kept = (n for n in names if self._real(refs.join(folder, n)) not in deleted)
                absent.append(Absent((folder,), tuple(kept)))
        return Inputs(files, tuple(absent))

    def _touched(self, inputs: Inputs) -> Iterator[str]:
        """Yield a note on each input written since the start. The ctime shows an undone edit."""
        for ref in inputs.files:
            try:
                status = os.stat(self.sources.locate(ref))
            except OSError:
                continue
            started = self._started.get(status.st_dev, self._started[None])
            if started < status.st_ctime_ns <= self._now(status.st_dev):
                yield f"{ref} was written to"

    def _now(self, device: int | None) -> int:
        """Return the time on a device. The cache's may be a file server with a clock of its own."""
        return time_in(self._cache) if device == self._cache_device else time.time_ns()

    def _real(self, ref: str) -> str:
        return os.path.realpath(self.sources.locate(ref))

    @staticmethod
    def _raise_if_changed(changes: list[str]) -> None:
        if changes:
            raise SourcesChangedError(
                f"its files changed during the build: {summarise(list(dict.fromkeys(changes)))}",
                "build again, once nothing is writing to them",
            )
