"""The background job: a detached `kernelpkg prewarm`, shared by all who miss the same module.

ID is the hash of the request. A process claims attempt N by creating N.claim, which only one can.

    jobs/ID/request.json    the module, its roots and the host
    jobs/ID/N.claim         who runs attempt N; it is also the heartbeat
    jobs/ID/N.generated/    a copy of generated sources, which their generator may rewrite
    jobs/ID/N.log           what it printed
    jobs/ID/N.failed        why it failed; on success, the whole folder is removed
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache import heartbeat
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import FormatError, KernelpkgError, MissError
from kernelpkg.files import list_folder, read_bounded, write_atomically, writing_to
from kernelpkg.host.probe import host_of
from kernelpkg.model import codec, limits, refs
from kernelpkg.model.arch import parse_arch, parse_cuda
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted
from kernelpkg.sources.local import Sources, bind

_ATTEMPTS = 20
# The job sees the packages that its caller sees, even those added to `sys.path` at run time.
_BOOTSTRAP = """\
import os, signal, sys
os.nice(10)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
sys.path[:] = sys.argv.pop(1).split(os.pathsep)
from kernelpkg.cli import main
main()
"""

_children: set[int] = set()


class Job(NamedTuple):
    claim: Path

    @property
    def log(self) -> Path:
        return self.claim.with_suffix(".log")

    def is_running(self, patience: float) -> bool:
        _reap()
        failed = self.claim.with_suffix(".failed").exists()
        return not failed and heartbeat.is_alive(self.claim, patience)

    def failure(self) -> MissError | None:
        def read(document: Json) -> MissError:
            return MissError(str(document["message"]), str(document["hint"]))

        try:
            data = read_bounded(self.claim.with_suffix(".failed"), limits.MIB)
            return codec.decode(data, "the job's result", read)
        except (OSError, FormatError):
            return None

    def record_failure(self, error: KernelpkgError) -> None:
        document = {"message": error.message, "hint": error.hint}
        with suppress(OSError):  # on a full disk, the caller sees a job that ended with no result
            write_atomically(self.claim.with_suffix(".failed"), codec.encode(document))

    def read_request(self) -> tuple[Wanted, Host]:
        def read(document: Json) -> tuple[Wanted, Host]:
            host = host_of(
                parse_arch(document["arch"]),
                codec.optional(document, "cuda", parse_cuda),
                document["gpu"],
                document["driver"],
                codec.optional(document, "driver_cuda", parse_cuda),
                document["facts"],
            )
            if document["manifest"] is None:
                return Wanted(document["name"], document["version"]), host
            roots = document["roots"]
            if (copy := self.claim.with_suffix(".generated")).is_dir():
                roots[refs.OWN] = str(copy)
            sources = bind(parse_manifest(document["manifest"]), roots)
            argument = document["name"] if sources.manifest.generated else roots.get(refs.OWN, "")
            return Wanted.of(sources)._replace(argument=argument), host

        request = self.claim.with_name("request.json")
        return codec.decode(read_bounded(request, limits.INDEX_BYTES), str(request), read)


def start_or_join(cache: Cache, settings: Settings, wanted: Wanted, host: Host) -> Job:
    """Return the running job for this module, or start one. Never wait."""
    request = codec.encode(_request(wanted, host))
    variables = settings._replace(journal=None, tuning_folder=None).to_environment()
    toolkit = [os.environ.get(name) for name in ("CUDA_HOME", "CXX", "PATH")]
    identity = codec.digest_of([codec.sha256(request), variables, toolkit, sys.executable])
    with writing_to(cache.writable):
        for _ in range(_ATTEMPTS):
            folder = cache.folder("jobs") / identity[:32]
            try:
                latest = max((int(claim.stem) for claim in folder.glob("*.claim")), default=0)
                if (job := Job(folder / f"{latest}.claim")).is_running(cache.patience):
                    return job
                job = Job(folder / f"{latest + 1}.claim")
                write_atomically(folder / "request.json", request)
                job.claim.touch(exist_ok=False)
                _copy_generated(job, wanted.sources)
                _spawn(job, variables)
                return job
            except (FileExistsError, FileNotFoundError):
                continue  # another caller claimed it, or the job has just ended
    hint = f"run `{wanted.command('prewarm')}`"
    raise MissError(f"cannot start a background job in {folder}", hint)


def lower_session_priority() -> None:
    """Give the job's session its niceness. With Linux's autogroups, only that counts outside it."""
    if os.getsid(0) != os.getpid():
        return  # started by hand, in somebody else's session
    for _ in range(_ATTEMPTS):
        try:
            Path("/proc/self/autogroup").write_text(str(os.nice(0)))
            return
        except BlockingIOError:
            time.sleep(0.1)  # the kernel allows ten changes a second, for all users together
        except OSError:
            return  # it has no autogroups


def _request(wanted: Wanted, host: Host) -> Json:
    sources = wanted.sources
    is_cubin = sources and sources.manifest.kind == "cubin"
    return {
        "name": wanted.name,
        "version": wanted.version,
        "key": sources and sources.key,
        "manifest": sources and sources.manifest.to_table(),
        "roots": sources and dict(sources.roots),
        "arch": str(host.arch),
        "cuda": host.cuda and str(host.cuda),
        "gpu": host.fact("gpu"),
        "driver": host.driver,
        "driver_cuda": host.driver_cuda and str(host.driver_cuda),
        # The job may not load the same libstdc++ as its caller.
        "facts": {} if is_cubin else {name: host.fact(name) for name in ("glibcxx", "cxxabi")},
    }


def _copy_generated(job: Job, sources: Sources | None) -> None:
    if sources and sources.manifest.generated and sources.manifest.kind != "files":
        with suppress(KeyError, FileNotFoundError):  # it has no files of its own
            shutil.copytree(sources.roots[refs.OWN], job.claim.with_suffix(".generated"))


def _spawn(job: Job, variables: dict[str, str]) -> None:
    """Start the job by `posix_spawn`, whose cost does not grow with the caller's memory."""
    package_parent = str(Path(__file__).parents[2])
    path = os.pathsep.join([*map(os.path.abspath, filter(None, sys.path)), package_parent])
    pid = os.posix_spawn(
        sys.executable,
        [sys.executable, "-P", "-c", _BOOTSTRAP, path, "prewarm", "--job", str(job.claim)],
        os.environ | variables | {"KERNELPKG_FLASHINFER": "0"},
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, str(job.log), os.O_WRONLY | os.O_CREAT, 0o644),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            *((os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in _inheritable()),
        ],
        setsid=True,
        setsigmask=(),
    )
    _children.add(pid)
    heartbeat.sign(job.claim, pid)


def _inheritable() -> Iterator[int]:
    """Yield the descriptors to close. A job that held a pipe would keep its reader waiting."""
    for descriptor in map(int, list_folder("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                yield descriptor


def _reap() -> None:
    """Collect the jobs that have ended, so that none stays a zombie."""
    for pid in list(_children):
        with suppress(ChildProcessError):  # someone else reaped it, or this process is a fork
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                continue
        _children.discard(pid)
