"""The Ray actor on each node of a cluster. It shares no file system with the driver."""

import atexit
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import zstandard

import kernelpkg
from build_farm.compile.tree import Tree
from build_farm.schedule.resources import Resources, available
from build_farm.toolchains.find import toolchains_for_build
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import build_scratch
from kernelpkg.files import writing_to
from kernelpkg.model.platform import Platform
from kernelpkg.model.refs import Roots
from kernelpkg.settings import load_settings


class NodeAgent:
    """Holds a node's copy of the sources for as long as one build lasts."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        atexit.register(self.close)

    def open(self, platform: Platform) -> tuple[str, list[Toolchain], Resources, Path]:
        """Return the node's kernelpkg release, toolchains, resources and working folder."""
        cache = Cache(load_settings())
        self._folder = self._stack.enter_context(build_scratch(cache))
        return (
            kernelpkg.__version__,
            toolchains_for_build(cache, platform),
            available(),
            self._folder,
        )

    def create_copy(
        self, name: str, tree: Tree, digests: Mapping[str, str], new: Mapping[str, bytes]
    ) -> Roots:
        """Add `tree` to the copy `name`. `new` has the contents that were not sent before."""
        with writing_to(self._folder):
            for digest, packed in new.items():
                (self._folder / digest).write_bytes(zstandard.decompress(packed))
            top = self._folder / name
            return tree.create_copy(top, lambda path: f"{self._folder}/{digests[path]}")

    def close(self) -> None:
        self._stack.close()
