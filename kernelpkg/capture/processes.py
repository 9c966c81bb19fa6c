"""Find the compilers among a command's processes, by watching /proc.

This sees a compiler whatever started it, such as ninja, a shell or C++ code. It can miss one that
ends within a few milliseconds.
"""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture import secrets
from kernelpkg.startup._kernelpkg.compilers import Compile, compile_in

_EXEC_WITHIN = 1.0  # seconds after its fork in which a process may become another program
_SHELLS = ("sh", "bash", "dash")  # these may do so at any time
_JOB = ["prewarm", "--job"]  # kernelpkg's own builds, which the journal reports by module


class Process(NamedTuple):
    pid: int
    argv: list[str]


@dataclass
class Sighting:
    compile: Compile
    ancestors: list[Process]  # the nearest first, as far as the command
    seconds: float = 0.0


class ProcessWatcher:
    """Make one before the command starts, and call `look` often while it runs."""

    def __init__(self, journal: Path, find_secrets: bool) -> None:
        self.sightings: dict[int, Sighting] = {}  # by pid; a compiler's own steps are left out
        self.secrets: dict[str, str] = {}  # from the environments of the command's processes
        self._mark = _mark_of(journal)
        self._find_secrets = find_secrets
        self._known = _pids()
        self._undecided: dict[int, float] = {}  # when each was first seen
        self._running: dict[int, float] = {}
        self._in_jobs: list[int] = []  # the compilers of kernelpkg's own builds

    @property
    def is_compiling(self) -> bool:
        """Whether a compiler is still running."""
        return any(map(_argv, list(self._running)))

    @property
    def is_building(self) -> bool:
        """Whether a compiler is still running, be it for one of kernelpkg's own builds."""
        return self.is_compiling or any(map(_argv, self._in_jobs))

    def look(self, command: int) -> None:
        """Take in the processes that have started or ended. `command` is the command's pid."""
        now, pids = time.monotonic(), _pids()
        self._undecided |= dict.fromkeys(sorted(pids - self._known), now)
        self._known = pids
        for pid, began in list(self._running.items()):
            self.sightings[pid].seconds = now - began
            if not _argv(pid):
                del self._running[pid]
        for pid, seen in list(self._undecided.items()):
            argv = _argv(pid)
            if self._find_secrets and self._mark in (entries := _environment(pid)):
                self.secrets |= secrets.in_words([*map(os.fsdecode, entries), *argv])
            if found := compile_in(argv):
                self._consider(pid, found, command, now)
            is_shell = bool(argv) and os.path.basename(argv[0]) in _SHELLS
            if found or not (is_shell or (pid in pids and now - seen < _EXEC_WITHIN)):
                del self._undecided[pid]

    def _consider(self, pid: int, found: Compile, command: int, now: float) -> None:
        ancestors = [] if pid == command else list(_ancestors(pid, command))
        family = [pid, *(ancestor.pid for ancestor in ancestors)]
        # A daemon has left the process tree, but has kept its environment.
        is_ours = command in family or self._mark in _environment(pid)
        is_step = any(member in self._running for member in family)
        is_job = any(ancestor.argv[-3:-1] == _JOB for ancestor in ancestors)
        if is_job:
            self._in_jobs = [*filter(_argv, self._in_jobs), pid]
        elif is_ours and not is_step:
            self.sightings[pid] = Sighting(found, ancestors)
            self._running[pid] = now


def started_under(journal: str) -> set[int]:
    """Return the processes whose environment names this journal."""
    mark = _mark_of(journal)
    return {pid for pid in _pids() if mark in _environment(pid)}


def first_environment() -> dict[str, str]:
    """Return the variables that this process was started with."""
    entries = (os.fsdecode(entry).partition("=") for entry in _environment("self"))
    return {name: value for name, _, value in entries}


def status_fields(pid: int | str = "self") -> list[bytes]:
    """Return the fields of /proc/PID/stat that follow the name: the state, the parent and so on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _mark_of(journal: str | Path) -> bytes:
    return os.fsencode(f"KERNELPKG_JOURNAL={journal}")


def _pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}


def _ancestors(pid: int, last: int) -> Iterator[Process]:
    while pid != last and (fields := status_fields(pid)):
        if (pid := int(fields[1])) <= 1:
            return
        yield Process(pid, _argv(pid))


def _argv(pid: int) -> list[str]:
    """Return a process's command line, which is empty once it has ended."""
    argv = [os.fsdecode(word) for word in _read(pid, "cmdline").split(b"\0") if word]
    is_script = len(argv) > 1 and os.path.basename(argv[0]) in _SHELLS and compile_in(argv[1:])
    return argv[1:] if is_script else argv


def _environment(pid: int | str) -> list[bytes]:
    return _read(pid, "environ").split(b"\0")


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""
