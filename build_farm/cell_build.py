"""Build one cell: preprocess its units, compile them, link them, and stage the bundle."""

import asyncio
import pickle
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import kernelpkg
from build_farm import assemble
from build_farm.compile import nvcc, nvrtc, targets
from build_farm.compile.checkout import Checkout, SourcesChangedError
from build_farm.compile.failure import Failure, explain
from build_farm.compile.inputs import interned, merge
from build_farm.compile.link import Link, Linked
from build_farm.compile.task_dir import Task, TaskResult, with_real_paths
from build_farm.compile.unit import Code, Scan, Unit, units_of
from build_farm.compile.unit_cache import UnitCache
from build_farm.plan.cell import Cell
from build_farm.schedule.history import Cost, History
from build_farm.schedule.node import Node, Work
from build_farm.schedule.scheduler import Job, JobCancelledError, Scheduler, Stage
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError
from kernelpkg.files import unique_name
from kernelpkg.model import codec, names
from kernelpkg.model.bundle import LIBRARY_NAME, Bundle
from kernelpkg.model.codec import without_empty
from kernelpkg.model.identity import Inputs
from kernelpkg.model.limits import MIB

T = TypeVar("T")

_SMALL_STEP = Cost(0.5, 256 * MIB)
_SLOW_SECONDS = 10  # a unit that takes longer is reported


class BuildContext:
    """What the cells of one build share. `retry_failed` ignores the saved compile errors."""

    def __init__(self, cache: Cache, nodes: Sequence[Node], retry_failed: bool = True) -> None:
        self.cache = cache
        self.retry_failed = retry_failed
        self.scheduler = Scheduler(nodes)
        self.unit_cache = UnitCache(cache)
        self.history = History(cache)
        # If two cells have the same unit, the second waits here and then finds it cached.
        self.unit_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)


class _OnDisk(Generic[T]):
    """A value that is kept on disk until needed. A whole matrix would not fit in memory."""

    def __init__(self, value: T, folder: Path) -> None:
        self._path = folder / unique_name()
        self._path.write_bytes(pickle.dumps(value))

    def load(self) -> T:
        value: T = pickle.loads(self._path.read_bytes())
        return value


class _Prepared(NamedTuple):
    """A unit with its cached code, or else with the task that will compile it."""

    unit: Unit
    scan: Scan
    code: _OnDisk[Code] | None
    task: _OnDisk[Task] | None


class CellBuild:
    """The build of one cell, in its private `folder`. Call `prepare`, then `finish`."""

    def __init__(self, cell: Cell, context: BuildContext, folder: Path) -> None:
        assert cell.toolchain and cell.target.arch
        self.units = list(units_of(cell.sources.manifest, cell.target.arch))
        self.compiled = 0
        self._cell, self._context, self._folder = cell, context, folder
        self._toolchain, self._unit_cache = cell.toolchain, context.unit_cache
        identity = cell.toolchain.identity
        self._key = codec.digest_of([kernelpkg.__version__, str(cell), cell.sources.key, identity])
        self._seen: list[Inputs] = []
        self._failure: Failure | None = None
        self._log: list[str] = []

    @property
    def inputs(self) -> Inputs:
        """What its tasks have read so far."""
        return merge(self._seen)

    @property
    def missing_header(self) -> str:
        """The header for lack of which it failed, if any."""
        return self._failure.missing if self._failure and self._failure.kind == "header" else ""

    async def prepare(self) -> None:
        """Apply the patches, and preprocess each unit whose code is not cached."""
        sources, cache = self._cell.sources, self._context.cache.writable
        if flag := targets.flag_for_ptx(sources.manifest):
            log.warn_once(
                f"{sources.manifest.name}: {flag} asks for PTX, which serves no newer GPU"
            )
        retries = self._context.retry_failed
        if not retries and (error := self._unit_cache.failure(self._key, sources, self._toolchain)):
            raise error
        self.checkout = await asyncio.to_thread(Checkout, sources, self._folder, cache)
        self._prepared = await self._saving_failure(self._all(map(self._prepare, self.units)))

    async def finish(self, staged: Path) -> Bundle:
        """Compile and link, write the bundle's files into `staged`, and return its record."""
        bundle = await self._saving_failure(self._finish(staged))
        self._unit_cache.forget_failure(self._key)
        lines = (line for text in self._log for line in text.splitlines())
        if any(not line.startswith("$ ") for line in lines) and (path := self._save_log()):
            log.info(f"{self._cell}: the compilers' messages are in {path}")
        return bundle

    async def codes(self) -> dict[Unit, Code]:
        stored = await self._all(map(self._compile, self._prepared))
        codes = {unit: code.load() for unit, code in zip(self.units, stored, strict=True)}
        self._seen += (code.inputs for code in codes.values())
        return codes

    async def _finish(self, staged: Path) -> Bundle:
        cell, manifest = self._cell, self._cell.sources.manifest
        codes = await self.codes()
        linked = await self._link(codes) if manifest.kind == "library" else None
        inputs = await asyncio.to_thread(self.checkout.final_inputs, self.inputs)
        patches = self.checkout.patched.to_json(cell.sources)
        built_with = without_empty(self._toolchain.versions | {"patches": patches})
        record = {"inputs": inputs, "built_with": built_with}
        if linked:
            scans = {item.unit: item.scan for item in self._prepared}
            return assemble.library_bundle(cell, linked, scans, staged, **record)
        try:
            return assemble.cubin_bundle(cell, codes, staged, **record)
        except BuildError as error:
            self._failure = Failure("error", error.message)
            raise

    async def _prepare(self, unit: Unit) -> _Prepared:
        unit_cache, toolchain = self._unit_cache, self._toolchain
        python = sys.version_info[:2]  # Python's headers are on the search path
        tools = toolchain.identity, toolchain.nvcc_mark, toolchain.device_mark
        key = codec.digest_of([kernelpkg.__version__, python, tools, unit])
        scan = await asyncio.to_thread(unit_cache.scan, key, self.checkout.view)
        code = await asyncio.to_thread(self._cached, scan.key) if scan else None
        task = None
        if scan is None or code is None:
            first = (nvcc.Preprocess if toolchain.compiler == "nvcc" else nvrtc.ListInputs)(unit)
            result = await self._run(unit.source, Stage.PREPROCESS, _SMALL_STEP, lambda: first)
            scan = result.value
            assert scan and scan.compile
            await asyncio.to_thread(self.checkout.check, scan.inputs)
            await asyncio.to_thread(unit_cache.save_scan, key, scan)
            task = _OnDisk(scan.compile, self._folder)
        scan = scan._replace(inputs=interned(scan.inputs), compile=None)
        self._seen.append(scan.inputs)
        return _Prepared(unit, scan, code, task)

    async def _compile(self, prepared: _Prepared) -> _OnDisk[Code]:
        unit, scan, code, task = prepared
        context = self._context
        async with context.unit_locks[scan.key]:
            if code := code or self._cached(scan.key):
                return code
            assert task
            where = f"{self._cell.sources.manifest.name} {unit.source}", str(self._cell.target)
            cost = context.history.estimate(*where, scan.size)
            result = await self._run(unit.source, Stage.COMPILE, cost, task.load)
            if self._toolchain.compiler == "nvrtc":  # it reads absolute includes from the original
                await asyncio.to_thread(self.checkout.check, scan.inputs)
            await asyncio.to_thread(self._unit_cache.save_code, scan.key, result.value)
        self.compiled += 1
        context.history.add(*where, result.usage)
        if result.usage.seconds > _SLOW_SECONDS:
            context.history.save()
            log.info(f"{self._cell}: compiled {unit.source} in {result.usage.seconds:.0f} s")
        return _OnDisk(result.value, self._folder)

    async def _link(self, codes: dict[Unit, Code]) -> Linked:
        manifest = self._cell.sources.manifest
        relocatable = [unit for unit in codes if targets.needs_device_link(unit.flags)]
        archs = targets.arch_options(relocatable[0].flags) if relocatable else []
        task = Link(
            tuple(code.image for code in codes.values()),
            manifest.link_flags,
            dict(manifest.embedded_cubins),
            tuple(word for option in archs for word in option.words),
        )
        result = await self._run(LIBRARY_NAME, Stage.LINK, _SMALL_STEP, lambda: task)
        linked: Linked = result.value
        self._seen.append(linked.inputs)
        return linked

    async def _run(
        self, name: str, stage: Stage, cost: Cost, task: Callable[[], Task], again: bool = False
    ) -> TaskResult:
        def work(memory: int) -> Work:
            checkout = None if stage == Stage.COMPILE and not again else self.checkout
            return Work(task(), self._toolchain, checkout, memory)

        if self._failure:
            raise JobCancelledError
        job = Job(str(self._cell), name, stage, self._toolchain.identity, cost, work, self)
        result = await self._context.scheduler.run(job)
        if result.failure and result.failure.kind == "sources" and not again:
            return await self._run(name, stage, cost, task, again=True)
        self._log.append(result.log)
        if result.failure:
            raise JobCancelledError if self._failure else self._fail(name, result.failure)
        return result

    def _fail(self, name: str, failure: Failure) -> BuildError:
        self._failure = failure
        self._seen += filter(None, [failure.inputs])
        summary = with_real_paths(failure.summary, self._cell.sources.roots, self._toolchain)
        if any(job.owner is self for job in self._context.scheduler.running):
            log.info(f"{self._cell}: {summary}")  # now, as its other units may take minutes
        return explain(failure._replace(summary=summary), name, self._toolchain, self._save_log())

    def _save_log(self) -> Path | None:
        sources, target = self._cell.sources, self._cell.target
        stem = f"{names.slug(sources.manifest.name)[:100]}-{target.arch}-{self._key[:8]}"
        text = with_real_paths("".join(self._log), sources.roots, self._toolchain)
        return self._unit_cache.save_log(stem, text)

    def _cached(self, key: str) -> _OnDisk[Code] | None:
        code = self._unit_cache.code(key, self.checkout.view)
        return code and _OnDisk(code, self._folder)

    async def _all(self, steps: Iterable[Awaitable[T]]) -> list[T]:
        """Await all steps. If one fails, cancel the waiting ones, but let running ones finish."""

        async def guarded(step: Awaitable[T]) -> T:
            try:
                return await step
            except Exception:
                self._context.scheduler.cancel(self)
                raise

        results: list[Any] = await asyncio.gather(*map(guarded, steps), return_exceptions=True)
        errors = [result for result in results if isinstance(result, BaseException)]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, JobCancelledError))
        return results

    async def _saving_failure(self, step: Awaitable[T]) -> T:
        """Await `step`. Save its error if the same inputs would cause it again."""
        try:
            return await step
        except BuildError as error:
            failure = self._failure
            if failure and failure.is_deterministic and not isinstance(error, SourcesChangedError):
                inputs = await asyncio.to_thread(self.checkout.final_inputs, self.inputs)
                # Retry once the header is installed, unless the toolchain has it already.
                missing = "" if self._toolchain.find_header(failure.missing) else failure.missing
                self._unit_cache.save_failure(self._key, error, inputs, missing)
            raise
