"""Run one task's programs in a private folder.

Compilers reach every file through symlinks with fixed names, so that no path of this machine
gets into their command lines or their output:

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
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from build_farm.compile.failure import Failure, StepError, diagnose
from build_farm.toolchains.inspect import clean_environment
from build_farm.toolchains.observer import Opened, observing
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.scratch import temporary_folder
from kernelpkg.errors import KernelpkgError
from kernelpkg.files import unique_name, writing_to
from kernelpkg.model import refs
from kernelpkg.model.limits import MIB

# Preprocessed text names its files as if they were in this folder. It does not exist, so ptxas
# finds no file times to record in line tables.
FAKE_ROOT = "/kernelpkg/"
LIST_SEARCH = "-Wp,-v"  # makes g++ print the folders that it searches, and those that it ignores

# Runs the command in $1, with `kill_pipe` as the shell's stdin. When that pipe closes, as it does
# however the builder ends, the command's whole process group is killed.
_GUARD = """exec 3<&0 </dev/null
(read _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
(eval "$1") 3<&-
status=$?; kill $!; wait $! 2>/dev/null; exit $status"""
_SEARCH_LIST = re.compile(
    r'^(?:(?:ignoring |  as it is ).*\n)*#include "\.\.\." search.*\n(?:.*\n)*?End of search.*\n',
    re.M,
)
_LINKED = re.compile(rf"(?:{FAKE_ROOT}|/proc/self/cwd/|(?<![\w./-]))(src|(?:roots|tools)/[\w.-]+)/")


class Usage(NamedTuple):
    seconds: float = 0
    cpu_seconds: float = 0
    memory: int = 0


class TaskResult(NamedTuple):
    value: Any
    failure: Failure | None
    log: str = ""
    usage: Usage = Usage()


class Task(Protocol):
    """One step of a build. It can be pickled, and so run on any machine with its toolchain."""

    def run(self, task_dir: "TaskDir") -> Any: ...


@contextmanager
def kill_pipe() -> Iterator[int]:
    """Yield a pipe for `run_task`. Its programs are killed when this block or process ends."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb"), open(write_end, "wb"):
        yield read_end


def run_task(
    task: Task, toolchain: Toolchain, roots: refs.Roots, top: Path, kill_fd: int
) -> TaskResult:
    started, own_cpu = time.monotonic(), time.thread_time()
    value = failure = None
    with writing_to(top), temporary_folder(top / unique_name()) as folder:
        task_dir = TaskDir(folder.resolve(), toolchain, roots, kill_fd)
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
    """Run a task outside the builder's process. Return any error, so no traceback wraps it."""
    try:
        with kill_pipe() as kill_fd:
            return run_task(task, toolchain, roots, top, kill_fd)
    except KernelpkgError as error:
        return error


def link_to(ref: str) -> str:
    """Return the path of `ref` inside a task's folder."""
    return refs.locate(ref, _root_links([refs.split(ref)[0] or refs.OWN]))


def expand(flag: str) -> str:
    return refs.expand(flag, _root_links(refs.roots_in(flag)))


def ref_of(path: str) -> str | None:
    """Return the ref of a path inside a task's folder, or None if it is under no root."""
    match path.split("/", 2):
        case "src", *rest:
            return refs.tidy("/".join([".", *rest]))
        case "roots", name, *rest:
            return refs.tidy("/".join([f"${{{name}}}", *rest]))
    return None


def with_real_paths(text: str, roots: refs.Roots, toolchain: Toolchain) -> str:
    """Return a compiler's messages with each link replaced by a path that the user can open."""
    folders = _folders(roots, toolchain)
    text = _LINKED.sub(lambda m: f"{folders[m[1]]}/" if m[1] in folders else m[0], text)
    return text.replace(f"{FAKE_ROOT}/", "/")


class TaskDir:
    """A task's folder, and what its programs have done. Relative paths start in the folder."""

    def __init__(self, folder: Path, toolchain: Toolchain, roots: refs.Roots, kill_fd: int) -> None:
        self.folder = folder
        self.toolchain = toolchain
        self.roots = roots
        self.log: list[str] = []
        self.opened: list[Opened] = []
        self.searched: set[str] = set()
        self.unsearched: set[str] = set()  # search folders that g++ found missing or repeated
        self.cpu_seconds = 0.0
        self.memory = 0
        self._kill_fd = kill_fd
        self._prefix = f"{folder}/"
        self.links = _folders(roots, toolchain)
        for link, target in self.links.items():
            (folder / link).parent.mkdir(parents=True, exist_ok=True)
            (folder / link).symlink_to(target)
        if refs.OWN not in roots:
            (folder / "src").mkdir()

    def locate(self, path: str) -> str:
        """Return a compiler's path with its link resolved, which is the same in every task."""
        parts = path.split("/")
        depth = 1 if parts[0] == "src" else 2
        target = self.links.get("/".join(parts[:depth]))
        return "/".join([target, *parts[depth:]]) if target else os.path.join(self.folder, path)

    def run(self, command: str, cwd: str = "") -> str:
        """Run a shell command and return what it printed. Raise StepError if it fails."""
        toolchain = self.toolchain
        environment = clean_environment() | {"TMPDIR": str(self.folder) if cwd else "."}
        if toolchain.cxx:
            environment |= {"CXX": toolchain.cxx.path, "NVCC": toolchain.path}
        opened: list[Opened] = []
        with (
            observing(toolchain.observer, opened) as observed,
            tempfile.TemporaryFile(dir=self.folder) as printed,
        ):
            process = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, "sh", command],
                cwd=self.folder / cwd,
                env=environment | dict(toolchain.environment) | observed,
                stdin=self._kill_fd,
                stdout=printed,
                stderr=printed,
                process_group=0,  # not a new session, which would lose a low priority
            )
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = code = os.waitstatus_to_exitcode(status)
            printed.seek(0)
            output = printed.read(16 * MIB).decode(errors="replace")
        self.opened += (Opened(tool, self._own(path, cwd), stamp) for tool, path, stamp in opened)
        for text in _SEARCH_LIST.findall(output):
            self.searched.update(self._own(f, cwd) for f in re.findall(r"(?m)^ (\S.*)", text))
            self.unsearched.update(self._own(f, cwd) for f in re.findall(r'ctory "(.*)"', text))
            output = output.replace(text, "")
        self.cpu_seconds += usage.ru_utime + usage.ru_stime
        self.memory = max(self.memory, usage.ru_maxrss * 1024)
        self.log.append(f"$ {' '.join(command.splitlines())}\n{output}")
        if code:
            is_full = shutil.disk_usage(self.folder).free < MIB
            raise StepError(diagnose(code if code > 0 else 128 - code, output, is_full))
        return output

    def try_again(self, command: str, is_needed: bool, cwd: str = "") -> bool:
        """Run a variant of an earlier command. Return False if the source does not compile so.

        Its messages are logged only then, since its warnings would repeat the earlier ones. If it
        `is_needed`, a failure that may pass, such as a lack of memory, is raised.
        """
        try:
            self.run(command, cwd)
        except StepError as error:
            if is_needed and not error.failure.is_deterministic:
                raise
            return False
        self.log.pop()
        return True

    def _own(self, path: str, cwd: str) -> str:
        """Return a program's path as it would be from the task's folder."""
        if "./" in path or "//" in path or path.endswith(("/", "/.")):
            path = refs.tidy(path)
        if path.startswith("/"):
            return path.removeprefix(self._prefix)
        return f"{cwd}/{path}".removesuffix("/.") if cwd else path


def _root_links(names: Iterable[str]) -> dict[str, str]:
    return {name: "src" if name == refs.OWN else f"roots/{name}" for name in names}


def _folders(roots: refs.Roots, toolchain: Toolchain) -> dict[str, str]:
    tools = {f"tools/{name}": folder for name, folder in toolchain.headers.items()}
    return tools | {link: roots[name] for name, link in _root_links(roots).items()}
