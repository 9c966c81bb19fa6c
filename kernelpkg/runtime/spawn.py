"""Start the background worker, and decide which callers may share one.

A worker gets nothing from its first caller but a `Context`, and its queue is named by a hash of
that. So no request is served with another caller's registries, keys, compiler or packages.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache import heartbeat
from kernelpkg.cache.scratch import process_id
from kernelpkg.errors import HostError
from kernelpkg.files import list_folder
from kernelpkg.model import codec
from kernelpkg.settings import Settings

# The worker sees the packages that its caller sees, even those added to `sys.path` at run time.
# They come in a file, since an argument has a limit on its length.
_BOOTSTRAP = """\
import os, signal, sys
os.nice(10)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
with open(sys.argv[-1].removesuffix("claim") + "path", "rb") as file:
    sys.path[:] = os.fsdecode(file.read()).split("\\0")
from kernelpkg.cli import main
main()
"""
# The worker is not given these, so that the ranks of a job share one. They are set by shells,
# launchers and engines, and mean nothing to a download or a compiler.
_PER_PROCESS = re.compile(
    r"(_|PWD|OLDPWD|SHLVL|\w*(RANK|WORLD_SIZE|WORKER_ID|VISIBLE_DEVICES)\w*|\w*_PID)$"
    r"|MASTER_|SLURMD?_|OMPI_(MCA|COMM|FILE)|PMIX?_|HYDRA_|PALS_|UCX_|NCCL_|GLOO_|[OK]MP_|RAY_"
    r"|(PY)?TORCH|TRITON_|VLLM_|SGL(ANG)?_|T(RT)?LLM_|FLASHINFER_|DG_|CUDA_(CACHE|DEVICE|MODULE)_"
)
# A worker reads none of these settings. The host comes with each request.
_CALLERS_SETTINGS = ("arch", "cuda", "gpu", "on_miss", "flashinfer", "journal", "tuning_folder")
_LONGEST_VARIABLE = 128 * 1024  # Linux starts no program that has a longer one

_children: set[int] = set()


class Context(NamedTuple):
    python: str
    path: list[str]
    environment: dict[str, str]

    @staticmethod
    def of_caller(settings: Settings) -> "Context":
        path = [*map(os.path.abspath, filter(None, sys.path)), str(Path(__file__).parents[2])]
        defaults = {name: Settings._field_defaults[name] for name in _CALLERS_SETTINGS}
        inherited = {
            name: value
            for name, value in os.environ.copy().items()
            if not _PER_PROCESS.match(name)
            and not (sys.flags.ignore_environment and name.startswith("PYTHON"))
            and len(os.fsencode(f"{name}={value}")) < _LONGEST_VARIABLE
        }
        variables = settings._replace(**defaults).to_environment()
        return Context(_python(), list(dict.fromkeys(path)), inherited | variables)

    @property
    def digest(self) -> str:
        """A hash of the context, with what else a child inherits: machine, user and folder."""
        places = []
        for link in ("cwd", "ns/mnt", "ns/net"):
            with suppress(OSError):
                places.append(os.readlink(f"/proc/self/{link}"))
        machine = process_id().partition("-")[0]
        return codec.digest_of([self, machine, os.geteuid(), os.getegid(), places])


def spawn(context: Context, claim: Path) -> None:
    """Start the worker by `posix_spawn`, whose cost does not grow with the caller's memory."""
    claim.with_suffix(".path").write_bytes(os.fsencode("\0".join(context.path)))
    log = str(claim.with_suffix(".log"))
    pid = os.posix_spawn(
        context.python,
        [context.python, "-P", "-c", _BOOTSTRAP, "prewarm", "--job", str(claim)],
        context.environment,
        file_actions=[
            (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            (os.POSIX_SPAWN_OPEN, 1, log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
            (os.POSIX_SPAWN_DUP2, 1, 2),
            *((os.POSIX_SPAWN_CLOSE, descriptor) for descriptor in _inheritable()),
        ],
        setsid=True,
        setsigmask=(),
    )
    _children.add(pid)
    with suppress(OSError):  # the worker signs it too
        heartbeat.sign(claim, pid, flags=0)


def reap() -> None:
    """Collect the workers that have ended, so that none stays a zombie."""
    for pid in list(_children):
        with suppress(ChildProcessError):  # someone else reaped it, or this process is a fork
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                continue
        _children.discard(pid)


def _python() -> str:
    """Return the program that runs this version of Python.

    Where Python is embedded, `sys.executable` is empty, the server itself, or any Python on PATH.
    """
    name = f"python{sys.version_info.major}.{sys.version_info.minor}"
    own = [sys.executable] if os.path.basename(sys.executable or "").startswith("python") else []
    installed = [f"{prefix}/bin/{name}" for prefix in (sys.exec_prefix, sys.base_exec_prefix)]
    is_embedded = not sys.orig_argv
    for candidate in (*installed, name, *own) if is_embedded else (*own, *installed, name):
        if program := shutil.which(candidate):
            return os.path.abspath(program)
    raise HostError(
        f"a background job needs {name}, which is neither in {sys.exec_prefix}/bin nor on PATH",
        "put it on PATH, or run `kernelpkg prewarm` before this program starts",
    )


def _inheritable() -> Iterator[int]:
    """Yield the descriptors to close. A worker that held a pipe would keep its reader waiting."""
    for descriptor in map(int, list_folder("/proc/self/fd")):
        with suppress(OSError):
            if descriptor > 2 and os.get_inheritable(descriptor):
                yield descriptor
