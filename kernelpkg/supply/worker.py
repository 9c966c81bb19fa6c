"""The background worker: serve the requests on a queue, and end once it has been empty a while.

Each request is a download and then, if need be, a build. The two have separate pools of threads,
so a long compile holds up no download. If a registry is silent, the build starts early.
"""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from kernelpkg.cache import heartbeat
from kernelpkg.cache.scratch import sweep
from kernelpkg.errors import KernelpkgError, MissError, RegistryError
from kernelpkg.files import list_folder, marking, unique_name
from kernelpkg.host import facts
from kernelpkg.runtime.queue import Queue, remove_abandoned
from kernelpkg.runtime.request import Request, read_request
from kernelpkg.supply.status import ModuleStatus
from kernelpkg.supply.supplier import MODULES_AT_ONCE, Supplier

_IDLE = 2.0  # seconds; a program often misses again as soon as its last module is ready
_POLL = 0.02
_SILENCE = 5.0  # seconds that a module which can be built waits for an index
_ENOUGH = 2 * MODULES_AT_ONCE  # with this many downloads in hand, it takes no more
_MOST_BUILDS = 16  # their compilers also share one budget of CPUs and memory
_DEATHS = 3  # how many workers may die while they serve a request before it counts as failed
_MARK = "serving-"
_HINT = "run `kernelpkg prewarm` on the module to see why"


class Worker:
    def __init__(self, claim: Path, new_supplier: Callable[[], Supplier], patience: float) -> None:
        self._claim = claim
        self._queue = Queue(claim.parent)
        self._layer = claim.parent.parent.parent
        self._new_supplier = new_supplier
        self._supplier: Supplier | None = None
        self._patience = patience
        self._downloads = ThreadPoolExecutor(MODULES_AT_ONCE)
        self._builds = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) + 1, _MOST_BUILDS))
        self._taken: dict[str, Future[Future[None] | None]] = {}  # a download may lead to a build
        self._asking: dict[str, tuple[float, Supplier, Request]] = {}  # and since when
        self._early: dict[str, Future[bool]] = {}  # each says whether it built the module

    def run(self) -> None:
        """Serve the queue until it is idle, or until callers have given it to another worker."""
        if not self._queue.is_owned_by(self._claim):
            return
        with suppress(OSError):
            heartbeat.sign(self._claim, flags=0)
        tidy(self._layer)  # now too, since in a crash loop no worker lives until it is idle
        with heartbeat.beating(self._claim, self._patience):
            try:
                self._serve()
            finally:
                self._downloads.shutdown(cancel_futures=True)
                self._builds.shutdown(cancel_futures=True)

    def _serve(self) -> None:
        busy_at = time.monotonic()
        while self._queue.is_owned_by(self._claim):
            self._taken = {name: step for name, step in self._taken.items() if not _is_over(step)}
            backlog = sum(not step.done() for step in self._taken.values()) // _ENOUGH
            if not backlog:
                self._take(self._queue.in_order({*self._queue.requests()} - {*self._taken}))
            self._build_despite_silence()
            if self._taken:
                busy_at = time.monotonic()
            elif time.monotonic() - busy_at > _IDLE:
                tidy(self._layer)
                if self._queue.close(self._claim):
                    return
            time.sleep(min(_POLL * (1 + backlog), 1))  # a long queue is slow to list

    def _take(self, names: list[str]) -> None:
        """Start these requests. They see no index, outage or package older than they are."""
        if not names:
            return
        facts.forget()
        try:
            self._supplier = self._supplier.renewed() if self._supplier else self._new_supplier()
        except KernelpkgError as error:
            for name in names:
                self._queue.finish(name, error)
            return
        for name in names:
            self._taken[name] = self._downloads.submit(self._download, name, self._supplier)

    def _download(self, name: str, supplier: Supplier) -> Future[None] | None:
        folder = self._queue.folder / name
        try:
            if sum(file.startswith(_MARK) for file in list_folder(folder)) >= _DEATHS:
                raise MissError(f"{_DEATHS} background workers died while getting it", _HINT)
            with _serving(folder):
                request = read_request(folder)
                self._asking[name] = time.monotonic(), supplier, request
                (status,) = supplier.download([ModuleStatus(request.wanted, request.host)])
        except Exception as error:
            return self._queue.finish(name, _explained(error))
        finally:
            self._asking.pop(name, None)
        if status.entry is None and status.wanted.sources:
            return self._builds.submit(self._build, name, supplier, request, status)
        return self._queue.finish(name, None if status.entry else status.error)

    def _build(self, name: str, supplier: Supplier, request: Request, miss: ModuleStatus) -> None:
        if not (name in self._early and self._early[name].result()):
            self._queue.finish(name, self._compile(name, supplier, request, miss))

    def _build_despite_silence(self) -> None:
        """Start to build each module whose index is overdue. Whichever comes first is used.

        Otherwise an engine would wait out the registry's time-outs for one module after another.
        """
        self._early = {name: build for name, build in self._early.items() if name in self._taken}
        for name, (since, supplier, request) in list(self._asking.items()):
            is_due = time.monotonic() - since > _SILENCE and name not in self._early
            if is_due and request.wanted.sources and supplier.awaits_index(request.wanted):
                self._early[name] = self._builds.submit(self._build_early, name, supplier, request)

    def _build_early(self, name: str, supplier: Supplier, request: Request) -> bool:
        silent = RegistryError(f"a registry has not answered for {_SILENCE:g} s")
        miss = ModuleStatus(request.wanted, request.host, error=silent)
        if is_built := self._compile(name, supplier, request, miss) is None:
            self._queue.finish(name, None)
        return is_built

    def _compile(
        self, name: str, supplier: Supplier, request: Request, miss: ModuleStatus
    ) -> KernelpkgError | None:
        """Build a module, and return why that failed."""
        _lower_session_priority()
        try:
            with _serving(self._queue.folder / name):
                (status,) = supplier.build([miss], retry_failed=False)
                if request.original and not _fits(status, request):  # the copy lacked a file
                    again = miss._replace(wanted=request.original)
                    (status,) = supplier.build([again], retry_failed=False)
        except Exception as error:
            return _explained(error)
        return None if status.entry else status.error


def tidy(layer: Path) -> None:
    """Remove the scratch folders and queues that killed processes left in a layer."""
    sweep(layer)
    remove_abandoned(layer)


def _is_over(step: Future[Future[None] | None]) -> bool:
    """Return True once a request is off the queue. Raise if it could not be taken off."""
    if not step.done():
        return False
    build = step.result()
    return build is None or (build.done() and build.result() is None)


def _fits(status: ModuleStatus, request: Request) -> bool:
    """Return True if what was built from a copy has the inputs that the original files give."""
    assert request.original and request.original.sources
    return bool(status.bundle and not request.original.sources.differences(status.bundle.inputs))


def _serving(request: Path) -> AbstractContextManager[None]:
    """Keep a mark in a request's folder during the block. A worker that dies leaves it there."""
    return marking(request / f"{_MARK}{unique_name()}")


def _explained(error: Exception) -> KernelpkgError:
    if isinstance(error, KernelpkgError):
        return error
    traceback.print_exception(error)
    return MissError(f"the background job failed: {type(error).__name__}: {error}", _HINT)


def _lower_session_priority() -> None:
    """Give the session this niceness. With Linux's autogroups, only that counts outside it."""
    if os.getsid(0) != os.getpid():
        return  # started by hand, in somebody else's session
    autogroup = Path("/proc/self/autogroup")
    for _ in range(20):
        try:
            if not autogroup.read_text().endswith(f" {os.nice(0)}\n"):
                autogroup.write_text(str(os.nice(0)))
            return
        except BlockingIOError:
            time.sleep(0.1)  # the kernel allows ten changes a second, for all users together
        except OSError:
            return  # it has no autogroups
