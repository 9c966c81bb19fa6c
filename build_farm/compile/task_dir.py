"""The private folder in which one task runs its programs.

Compilers reach everything by links with fixed names, so no path of this machine gets into a
command line or into their output:

    src           the module's own folder
    roots/NAME    each other root
    tools/NAME    each of the toolchain's header folders
"""

import os
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from build_farm.compile.failure import Failure, StepError, diagnose
from build_farm.toolchains.inspect import clean_environment
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.errors import KernelpkgError
from kernelpkg.files import writing_to
from kernelpkg.model import refs
from kernelpkg.model.limits import MIB

# The folder that preprocessed text claims to be from. It does not exist, so ptxas finds no file
# times to record in line tables.
FAKE_ROOT = "/kernelpkg/"

# The shell's stdin is a pipe that only the builder can write. It ends when the builder does, by
# whatever means, and the whole process group is then killed.
_GUARD = """exec 3<&0 </dev/null
(read _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
(eval "$1") 3<&-
status=$?; kill $!; wait $! 2>/dev/null; exit $status"""
_LINKED = re.compile(rf"(?:{FAKE_ROOT}|/proc/self/cwd/|(?<![\w./-]))(src|(?:roots|tools)/[\w-]+)/")


class Usage(NamedTuple):
    seconds: float = 0
    cpu_seconds: float = 0
    memory: int = 0


class TaskResult(NamedTuple):
    value: Any
    failure: Failure | None
    log: str
    usage: Usage


class Task(Protocol):
    """A value that can be pickled, and so sent to any machine that has its toolchain."""

    def run(self, task_dir: "TaskDir") -> Any: ...


@contextmanager
def kill_pipe() -> Iterator[int]:
    """A pipe for `perform`. No program that was given it outlives this block, or this process."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb"), open(write_end, "wb"):
        yield read_end


def run_task(
    task: Task, toolchain: Toolchain, roots: refs.Roots, top: Path, kill_fd: int
) -> TaskResult:
    started, own_cpu = time.monotonic(), time.thread_time()
    value = failure = None
    with writing_to(top), tempfile.TemporaryDirectory(dir=top) as folder:
        task_dir = TaskDir(Path(folder), toolchain, roots, kill_fd)
        try:
            value = task.run(task_dir)
        except StepError as error:
            failure = error.failure
    cpu_seconds = task_dir.cpu_seconds + time.thread_time() - own_cpu
    usage = Usage(time.monotonic() - started, cpu_seconds, task_dir.memory)
    return TaskResult(value, failure, "".join(task_dir.log), usage)


def run_in_worker(
    task: Task, toolchain: Toolchain, roots: refs.Roots, top: Path
) -> TaskResult | KernelpkgError:
    """For another process than the builder. An error is returned, so that no traceback wraps it."""
    try:
        with kill_pipe() as kill_fd:
            return run_task(task, toolchain, roots, top, kill_fd)
    except KernelpkgError as error:
        return error


def link_to(ref: str) -> str:
    """The path by which a compiler reaches `ref`."""
    return refs.locate(ref, _Links())


def expand(flag: str) -> str:
    return refs.expand(flag, _Links())


def ref_of(path: str) -> str | None:
    """The inverse of `link_to`, for a path that goes through a root's link."""
    match path.split("/", 2):
        case "src", *rest:
            return refs.tidy("/".join([".", *rest]))
        case "roots", name, *rest:
            return refs.tidy("/".join([f"${{{name}}}", *rest]))
    return None


def with_real_paths(text: str, roots: refs.Roots, toolchain: Toolchain) -> str:
    """A compiler's messages, with paths that a person can open."""
    folders = _folders(roots, toolchain)
    text = _LINKED.sub(lambda m: f"{folders[m[1]]}/" if m[1] in folders else m[0], text)
    return text.replace(f"{FAKE_ROOT}/", "/")


class TaskDir:
    def __init__(self, folder: Path, toolchain: Toolchain, roots: refs.Roots, kill_fd: int) -> None:
        self.folder = folder
        self.toolchain = toolchain
        self.roots = roots
        self.log: list[str] = []
        self.cpu_seconds = 0.0
        self.memory = 0
        self._kill_fd = kill_fd
        self.links = _folders(roots, toolchain)
        for link, target in self.links.items():
            (folder / link).parent.mkdir(exist_ok=True)
            (folder / link).symlink_to(target)
        if refs.OWN not in roots:
            (folder / "src").mkdir()

    def locate(self, path: str) -> str:
        """A path as a compiler spells it, without the link, and so alike for every task."""
        parts = path.split("/")
        depth = 1 if parts[0] == "src" else 2
        target = self.links.get("/".join(parts[:depth]))
        return "/".join([target, *parts[depth:]]) if target else os.path.join(self.folder, path)

    def run(self, command: str, cwd: str | None = None) -> str:
        """Run a shell command and return what it printed. If it fails, so does the task."""
        toolchain = self.toolchain
        environment = clean_environment() | {"TMPDIR": "." if cwd is None else str(self.folder)}
        if toolchain.cxx:
            environment |= {"CXX": toolchain.cxx.path, "NVCC": toolchain.path}
        with tempfile.TemporaryFile(dir=self.folder) as printed:
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", command],
                cwd=cwd or self.folder,
                env=environment | dict(toolchain.environment),
                stdin=self._kill_fd,
                stdout=printed,
                stderr=printed,
                process_group=0,  # a session of its own would not inherit a low priority
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = code = os.waitstatus_to_exitcode(status)
            printed.seek(0)
            output = printed.read(16 * MIB).decode(errors="replace")
        self.cpu_seconds += usage.ru_utime + usage.ru_stime
        self.memory = max(self.memory, usage.ru_maxrss * 1024)
        self.log.append(f"$ {' '.join(command.splitlines())}\n{output}")
        if code:
            is_full = shutil.disk_usage(self.folder).free < MIB
            raise StepError(diagnose(code if code > 0 else 128 - code, output, is_full))
        return output


class _Links(dict[str, str]):
    """Every root's link, whatever its name."""

    def __contains__(self, name: object) -> bool:
        return True

    def __missing__(self, name: str) -> str:
        return "src" if name == refs.OWN else f"roots/{name}"


def _folders(roots: refs.Roots, toolchain: Toolchain) -> dict[str, str]:
    tools = {f"tools/{name}": folder for name, folder in toolchain.headers.items()}
    return tools | {_Links()[name]: folder for name, folder in roots.items()}
