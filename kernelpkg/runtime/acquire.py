"""Get one module for one GPU: from the cache at once, or else through a background job."""

import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache, segments_of
from kernelpkg.cache.lookup import look_up
from kernelpkg.errors import FormatError, HostError, InputError, KernelpkgError, MissError
from kernelpkg.host.probe import find_host
from kernelpkg.model.arch import Arch
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import Spec, find, read_pins

if TYPE_CHECKING:
    from kernelpkg.runtime.job import Job

ModuleState = Literal["ready", "pending", "failed"]

# The folders of a journal that have a file for each module that was ready, and each that was not.
HITS, MISSES = "hits", "misses"
_POLL = 0.02
_JOBS = 5  # how many jobs may end with no result before the module counts as failed


class Acquisition:
    """One module that is pending, ready or failed. The last two are final.

    Its state changes only when it is read. It has no thread and no lock, so it survives a `fork`,
    and threads that race in it only repeat a lookup.
    """

    _job: "Job"  # set while it is pending

    def __init__(
        self, spec: Spec, settings: Settings, device: int = 0, *, is_hooked: bool = False
    ) -> None:
        """`is_hooked` is for a JIT's hook, which keeps its module in a recording by itself."""
        self.spec = spec
        self.name = spec.name
        self.settings = settings
        self.entry: Entry | None = None
        self.error: KernelpkgError | None = None
        self.images: dict[
            str, bytes
        ] = {}  # a ready module's cubins, read now in case gc removes them
        self.host: Host | None = None
        self._cache = Cache(settings)
        self._pins = read_pins(settings.lock)
        self._is_hooked = is_hooked
        self._miss = ""
        self._jobs = 0
        self._for_other_gpus: dict[Arch, Acquisition] = {}
        try:
            self.host = find_host(settings, device)
            self._wanted = spec.on(self.host)
            self._advance()
        except (HostError, MissError) as error:
            self.error = error
        if settings.journal:
            self._note(settings.journal)
        if settings.on_miss != "background":
            self.wait()

    @property
    def state(self) -> ModuleState:
        if not (self.entry or self.error or self._job.is_running(self._cache.patience)):
            try:
                self._advance()
            except KernelpkgError as error:
                self.error = error
        return "ready" if self.entry else "failed" if self.error else "pending"

    @property
    def reason(self) -> str | None:
        """Why the module is not ready."""
        match self.state:
            case "pending":
                return f"{self._miss}; a background job is getting it (log: {self._job.log})"
            case "failed":
                return str(self.error)
        return None

    def wait(self, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        if timeout is None and self.state == "pending":
            log.warn(f"waiting for {self.name}: {self.reason}")
        while self.state == "pending":
            if (left := deadline - time.monotonic()) <= 0:
                return False
            time.sleep(min(_POLL, left))
        self.require()
        return True

    def require(self) -> Entry:
        """Return the entry of a ready module, or raise an error that says why it is not ready."""
        if self.state == "pending":
            raise MissError(
                f"{self.name} is not ready: {self.reason}",
                "check module.ready, call module.wait(), or use kernelpkg.switch()",
            )
        if self.entry is None:
            assert self.error is not None
            raise MissError(f"{self.name} is not available: {self.error.message}", self.error.hint)
        return self.entry

    def on_device(self, device: int) -> "Acquisition":
        """Return the same module for another GPU, which is `self` if that has the same arch."""
        if self.host is None or (arch := find_host(self.settings, device).arch) == self.host.arch:
            return self
        if arch not in self._for_other_gpus:
            self._for_other_gpus[arch] = Acquisition(self.spec, self.settings, device)
        return self._for_other_gpus[arch]

    def _note(self, journal: Path) -> None:
        """Tell `kernelpkg run` of the hit or the miss, unless it has ended."""
        path = journal / (HITS if self.entry else MISSES) / segments_of(self.name)[0]
        with suppress(OSError):
            if not (self.entry and path.exists()):
                path.parent.mkdir(exist_ok=True)
                why = "" if self.entry else self.error.message if self.error else self._miss
                path.write_text(f"{self.name}\n{why}")

    def _keep(self) -> None:
        """Keep the module for `record` or `run --push`, with its bundle if it has one."""
        journal = self.settings.journal
        if journal and self.host and not self._is_hooked and (journal / "manifests").is_dir():
            from kernelpkg.runtime import asked  # which any other hit need not import

            asked.keep(self.settings, self._wanted, self.host, self.entry)

    def _advance(self) -> None:
        """Look in the cache; on a miss, start a job unless the last one has said why it failed."""
        assert self.host is not None
        ended = self._job if self._jobs else None
        found = look_up(self._cache, self._wanted, self.host, self._pins)
        if entry := found.entry:
            with suppress(FormatError):  # gc has just removed it, so this is a miss
                files = {kernel.file for kernel in entry.bundle.kernels.values()}
                self.images = {file: entry.read(file) for file in files}
                self.entry = entry
                self._keep()
                return
        self._miss = f"no bundle for {self.host}: {found.reason}"
        self._keep()
        if self.settings.on_miss == "error":
            raise MissError(
                self._miss,
                f"run `{self._wanted.command('prewarm')}` first, or unset KERNELPKG_ON_MISS",
            )
        if (jobs := self._jobs) and (failure := self._job.failure()):
            raise failure
        if jobs and (self._job is not ended or self._job.is_running(self._cache.patience)):
            return  # another thread has just started one
        if jobs >= _JOBS:
            log_says = f"log: {self._job.log}", self._job.last_words()
            raise MissError(
                f"{self._miss}; {_JOBS} background jobs ended without it "
                f"({': '.join(filter(None, log_says))})",
                f"run `{self._wanted.command('prewarm')}` to see why",
            )
        from kernelpkg.runtime.job import start_or_join  # which a hit need not import

        self._job = start_or_join(self._cache, self.settings, self._wanted, self.host)
        self._jobs = jobs + 1  # threads that race here count as one


def acquire(module: str, device: int = 0) -> Acquisition:
    """Start to get a module. Raises for a bad module or setting; other failures are a state."""
    settings = load_settings()
    specs = find(module, read_pins(settings.lock))
    if not specs:
        raise InputError(f"{module} names only published versions", "ask for NAME==VERSION")
    if len(specs) > 1:
        raise InputError(
            f"{module} stands for {len(specs)} modules: {', '.join(map(str, specs[:5]))}",
            "name one of them",
        )
    return Acquisition(specs[0], settings, device)
