"""Run tasks on the nodes of a Ray cluster.

The driver places every task itself, since only it knows the order and each unit's memory. Ray
sends the task to that node, and keeps it from overloading a cluster that others use too.
"""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary, WeakSet

import zstandard

import kernelpkg
from build_farm.compile.checkout import Checkout
from build_farm.compile.failure import Failure
from build_farm.compile.task_dir import TaskResult, run_in_worker
from build_farm.compile.tree import EMPTY, Collector, Tree
from build_farm.schedule import remote
from build_farm.schedule.node import NodeLostError, Work
from build_farm.schedule.resources import Resources
from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError, HostError, InputError, KernelpkgError
from kernelpkg.files import unique_name
from kernelpkg.model import codec
from kernelpkg.model.platform import Platform
from kernelpkg.model.refs import Roots
from kernelpkg.settings import Settings
from kernelpkg.sources.hashing import hash_source

try:
    import ray
    from ray.exceptions import OutOfMemoryError, RayError, RayTaskError, WorkerCrashedError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ImportError as error:
    raise HostError(f"--ray needs Ray: {error}", "run `pip install ray`") from None

_START_SECONDS = 120
_CLOSE_SECONDS = 10
_TRIES = 3
_CHECK = "check the address, and that `ray status` works on the head node"
_run = ray.remote(num_cpus=1, max_retries=0)(run_in_worker)
_NodeAgent: Any = ray.remote(num_cpus=0)(remote.NodeAgent)


class _SharedTree:
    """One tree that holds the files of all the modules without patches."""

    def __init__(self, cache: Cache) -> None:
        self._collector = Collector(cache.writable)
        self._added: WeakSet[Checkout] = WeakSet()
        self._lock = Lock()

    def including(self, checkout: Checkout) -> Tree:
        with self._lock:
            if checkout not in self._added:
                self._collector.add_module(checkout.sources)
                self._added.add(checkout)
            return self._collector.tree(checkout.sources.roots)


class RayNode:
    def __init__(self, about: dict[str, Any], shared: _SharedTree, platform: Platform) -> None:
        self.name = f"{about['NodeManagerHostname']} ({about['NodeID'][:8]})"
        self._offered = about["Resources"]
        self._here = NodeAffinitySchedulingStrategy(about["NodeID"], soft=False)
        self._agent = _NodeAgent.options(scheduling_strategy=self._here).remote()
        self._opening = self._agent.open.remote(platform)
        self._shared = shared
        self._mirrored = EMPTY
        self._sent: set[str] = set()
        self._copied: WeakKeyDictionary[Checkout, Roots] = WeakKeyDictionary()
        self._copy_lock = asyncio.Lock()

    def join(self, jobs: int | None) -> str | None:
        """Wait for the node's toolchains and resources. Return the reason if it is unusable."""
        try:
            about = ray.get(self._opening, timeout=_START_SECONDS)
        except RayError as error:
            return _last_line(error)
        release, self.toolchains, own, self._folder = about
        if release != kernelpkg.__version__:
            return f"it has kernelpkg {release}, and the driver has {kernelpkg.__version__}"
        cpus = int(self._offered["CPU"])
        memory = int(self._offered.get("memory", own.memory))
        self.resources = Resources(min(jobs or cpus, cpus), min(own.memory, memory))
        self.most_tasks = self.resources.cpus
        return None

    def close(self) -> Any:
        return self._agent.close.remote()

    async def run(self, work: Work) -> TaskResult:
        try:
            result = await self._attempt(work)
        except OutOfMemoryError:
            return TaskResult(None, Failure("memory", "Ray's memory monitor killed it"))
        except RayTaskError as error:
            raise NodeLostError(_last_line(error)) from None
        except RayError:
            raise NodeLostError("it has left the cluster") from None
        if isinstance(result, KernelpkgError):
            raise NodeLostError(result.message)
        if result.failure and result.failure.kind == "disk":
            raise NodeLostError("its disk is full")
        return result

    async def _attempt(self, work: Work) -> TaskResult | KernelpkgError:
        """Run a task. Retry if its worker dies, to tell a killed worker from a lost node."""
        usable = (toolchain for toolchain in self.toolchains if not toolchain.problem)
        toolchain = next(t for t in usable if t.identity == work.toolchain.identity)
        roots = await self._copy_sources(work.checkout) if work.checkout else {}
        task = _run.options(scheduling_strategy=self._here)
        for _ in range(_TRIES):
            with suppress(WorkerCrashedError):
                result: TaskResult = await task.remote(work.task, toolchain, roots, self._folder)
                return result
        return TaskResult(None, Failure("memory", "its Ray worker was killed"))

    async def _copy_sources(self, checkout: Checkout) -> Roots:
        """Send the node a module's files, and return their roots. Unpatched ones share a copy."""
        async with self._copy_lock:
            if checkout not in self._copied:
                name, tree = unique_name(), checkout.tree
                if tree is None:
                    whole = await asyncio.to_thread(self._shared.including, checkout)
                    name, tree, self._mirrored = "shared", whole.without(self._mirrored), whole
                digests, new = await asyncio.to_thread(self._pack, tree, checkout)
                roots = await self._agent.create_copy.remote(name, tree, digests, new)
                self._copied[checkout] = roots
                self._sent.update(new)
            return self._copied[checkout]

    def _pack(self, tree: Tree, checkout: Checkout) -> tuple[dict[str, str], dict[str, bytes]]:
        """Return each file's hash, and the compressed contents that the node lacks."""
        digests, new = {}, {}
        for path in tree.files:
            file = checkout.content_of(path)
            digest = hash_source(file)
            if digest not in self._sent and digest not in new:
                content = b""  # if the compiler reads an unreadable file, the driver's check fails
                with suppress(OSError):
                    content = Path(file).read_bytes()
                new[digest := codec.sha256(content)] = zstandard.compress(content)
            digests[path] = str(digest)
        return digests, new


@contextmanager
def cluster_nodes(
    address: str, jobs: int | None, settings: Settings, platform: Platform
) -> Iterator[list[RayNode]]:
    """Connect to Ray, and yield the nodes that can build, those with the most CPUs first."""
    _check_reachable(address, settings)
    with _connected(address):
        with_cpus = (n for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU", 0) >= 1)
        nodes, shared = [], _SharedTree(Cache(settings))
        for node in [RayNode(about, shared, platform) for about in with_cpus]:
            if reason := node.join(jobs):
                log.warn(f"the node {node.name} is not used: {reason}")
            else:
                nodes.append(node)
        if not nodes:
            raise BuildError(
                f"no node of the Ray cluster at {address} can build",
                f"each needs a CPU and kernelpkg {kernelpkg.__version__}",
            )
        try:
            yield sorted(nodes, key=lambda node: -node.resources.cpus)
        finally:
            closing = [node.close() for node in nodes]
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connect to Ray. Meanwhile send stdout to stderr, since Ray prints its notices there."""
    with ExitStack() as stack:
        stack.callback(os.close, stdout := os.dup(1))
        stack.callback(os.dup2, stdout, 1)
        stack.callback(sys.stdout.flush)
        os.dup2(2, 1)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, RayError) as error:
            raise HostError(f"cannot join Ray at {address}: {_last_line(error)}", _CHECK) from None
        stack.callback(ray.shutdown)
        yield


def _check_reachable(address: str, settings: Settings) -> None:
    """Raise unless `address` answers. Ray would retry for minutes, or start a new cluster."""
    if settings.offline:
        raise InputError("--ray needs the network, and KERNELPKG_OFFLINE is set", "unset it")
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError
        socket.create_connection((parts.hostname, parts.port), settings.timeout).close()
    except ValueError:
        raise InputError(
            f"{address!r} is not a Ray address", "give the head node's HOST:PORT, or auto"
        ) from None
    except OSError as error:
        reason = error.strerror or error
        raise HostError(f"cannot reach Ray at {address}: {reason}", _CHECK) from None


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:300]
