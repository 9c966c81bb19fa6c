"""A cell (one module for one target), its result, and where its bundle goes."""

from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from build_farm.patching.series import HunkResult
from build_farm.toolchains.cross import cpu_of, is_cross
from build_farm.toolchains.toolchain import Toolchain
from build_farm.toolchains.torch_builds import Torch
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.lookup import missing_symbols
from kernelpkg.errors import BuildError, KernelpkgError
from kernelpkg.host.probe import host_of
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json, target_to_json
from kernelpkg.model.host import UNKNOWN, Host, Target, why_not
from kernelpkg.model.platform import Platform
from kernelpkg.sources.local import Sources

CellState = Literal["planned", "built", "cached", "published", "skipped", "failed"]


class Cell(NamedTuple):
    """A `files` module has no toolchain. If `host` is set, the bundle must run there."""

    sources: Sources
    target: Target
    toolchain: Toolchain | None = None
    host: Host | None = None
    platform: Platform = Platform()  # what was asked of a library
    torch: Torch | None = None  # an extension's, whose `sources` are then those of a library

    def __str__(self) -> str:
        return f"{self.sources.manifest.name} {self.result('planned').built_for}"

    @property
    def cpu(self) -> str | None:
        """The CPU that a library is built for. Other kinds have none."""
        if self.sources.manifest.kind != "library":
            return None
        return self.toolchain.cpu if self.toolchain else cpu_of(self.platform)

    def why_unusable(self, bundle: Bundle) -> str | None:
        """Return why `bundle` cannot stand for this cell, or None.

        With no `host`, a library must suit the builder: this machine, with the toolchain's CPU
        and tvm-ffi. For another CPU or glibc, this machine's system libraries do not count.
        """
        if self.host:
            reason = why_not(bundle.kind, bundle.target, bundle.requires, self.host)
            return reason or missing_symbols(bundle)
        if self.sources.manifest.kind != "library" or not self.target.arch:
            return None
        known = {"cpu-flags": bundle.requires.get("cpu-flags")}  # another build would need them too
        known["cpu"], toolchain = self.cpu, self.toolchain
        known |= self.torch.facts if self.torch else {}
        if toolchain:
            known["tvm-ffi"] = toolchain.tvm_ffi
        if self.platform.glibc or is_cross(self.cpu):
            is_portable = self.platform.glibc or (toolchain and toolchain.is_portable)
            if is_portable and "glibcxx" in bundle.requires and "glibc" not in bundle.built_with:
                return "needs the libstdc++ of the machine that built it"
            of_gxx = toolchain.cxx.glibc if toolchain and toolchain.cxx else None
            known["glibc"] = self.platform.glibc or of_gxx or UNKNOWN
            known |= {"glibcxx": UNKNOWN, "cxxabi": UNKNOWN}
        return why_not(
            bundle.kind, Target(), bundle.requires, host_of(self.target.arch, known=known)
        )

    def result(self, state: CellState, reason: str = "") -> "CellResult":
        manifest = self.sources.manifest
        compiler = self.toolchain and str(self.toolchain)
        result = CellResult(manifest.name, manifest.version, self.target, state, reason, compiler)
        torch = self.torch and self.torch.version
        return result._replace(cpu=self.cpu, platform=self.platform, torch=torch)

    def failed(self, error: KernelpkgError) -> "CellResult":
        return self.result("failed").with_error(error)


class CellResult(NamedTuple):
    """`cached` and `published` mean that the bundle was there before this build."""

    name: str
    version: str
    target: Target
    state: CellState
    reason: str = ""
    compiler: str | None = None
    error: KernelpkgError | None = None
    digest: str | None = None
    entry: Entry | None = None
    units: int = 0
    compiled: int = 0
    hunks: tuple[HunkResult, ...] = ()
    cpu: str | None = None
    platform: Platform = Platform()
    torch: str | None = None

    @property
    def built_for(self) -> str:
        words = str(self.target), str(self.platform), self.torch and f"torch {self.torch}"
        return " ".join(filter(None, words))

    def with_error(self, error: KernelpkgError) -> "CellResult":
        """Return a copy with `error` as its reason, and also as its error if it failed."""
        named = BuildError(f"{self.name} {self.built_for}: {error.message}", error.hint)
        reason = error.message.partition("\n")[0]
        return self._replace(reason=reason, error=named if self.state == "failed" else None)

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "version": self.version,
            "target": target_to_json(self.target),
            "cpu": self.cpu,
            **({"torch": self.torch} if self.torch else {}),
            "state": self.state,
            "reason": self.reason or None,
            "compiler": self.compiler,
            "digest": self.digest,
            "path": self.entry and str(self.entry.path),
            "units": self.units,
            "compiled": self.compiled,
            "patches": [hunk._asdict() for hunk in self.hunks],
            "error": self.error and self.error.message,
            "hint": self.error and self.error.hint,
        }


class Destination(Protocol):
    def find(self, cell: Cell) -> CellResult | None:
        """Return a result if the cell's bundle is there already."""

    def deliver(self, cell: Cell, staged: Path, bundle: Bundle) -> CellResult:
        """Store `bundle`, whose files are in `staged`."""

    def confirm(self, results: list[CellResult]) -> list[CellResult]:
        """Finish storing, and return `results` with those that were not stored as failed."""
