"""Start the user's command as it would start alone, and end as it ended."""

import errno
import os
import posix
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, NoReturn

from kernelpkg.capture import streams
from kernelpkg.capture.forks import die_with, prctl
from kernelpkg.capture.processes import first_environment
from kernelpkg.capture.relay import SIGNALS, Relay
from kernelpkg.capture.relay import Ending as Ending
from kernelpkg.capture.witness import Witness
from kernelpkg.errors import InputError

_PR_SET_DUMPABLE = 4
_OWN_PID = ("LISTEN_PID", "WATCHDOG_PID")  # systemd's: they must name the process that reads them


class Command(NamedTuple):
    argv: Sequence[str]
    variables: Mapping[str, str]  # to add to its environment
    keep_stdout_clear: bool  # send its output to stderr

    def with_variables(self, more: Mapping[str, str]) -> "Command":
        return self._replace(variables={**self.variables, **more})


def run(command: Command, on_start: Callable[[int], None] = lambda _pid: None) -> Ending:
    """Run a command to its end, in this process group so that it keeps the terminal.

    `on_start` is given its pid. From then on this process takes no signal: one that comes too
    late for the command is no reason to lose its report or its recording.
    """
    own = {streams.STDERR, *[streams.STDOUT] * command.keep_stdout_clear}
    handed_over = set(streams.inherited()) - own
    process = _start(command)
    witness = Witness(process.pid, command.variables.get("KERNELPKG_JOURNAL"))
    streams.release(handed_over)
    on_start(process.pid)
    ending = Relay(process.pid, witness).wait()
    process.returncode = ending.status
    witness.dismiss()
    return ending


def exit_like(ending: Ending, failed: bool = False) -> NoReturn:
    """End this process at once, as the command ended. If that succeeded and `failed`, exit 1.

    A shell stops a script on Ctrl-C, and systemd calls a stop clean, only if the process dies of
    the signal. SIGKILL gives status 137, which tells it from a kill of this process itself.
    """
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, AttributeError):
            stream.flush()
    if (number := ending.killed_by) in SIGNALS:
        prctl(_PR_SET_DUMPABLE, 0)  # a second core dump could replace the command's
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
        signal.raise_signal(number)  # which does nothing to a container's process 1
    os._exit(ending.status or failed)


def _start(command: Command) -> subprocess.Popen[bytes]:
    parent, argv = os.getpid(), command.argv
    locale = first_environment().get("LC_CTYPE")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, no status is kept

    def prepare() -> None:
        die_with(parent)
        own_pid = {name: str(os.getpid()) for name in _OWN_PID if os.getenv(name) == str(parent)}
        for name, value in {**command.variables, **own_pid}.items():
            posix.putenv(name, value)  # an outer `run` would seed a folder given to `os.putenv`
        if os.getenv("LC_CTYPE") in ("C.UTF-8", "C.utf8"):  # Python sets it in the C locale
            os.unsetenv("LC_CTYPE") if locale is None else os.putenv("LC_CTYPE", locale)
        signal.signal(signal.SIGCHLD, on_child)
        for number in filter(lambda n: callable(signal.getsignal(n)), SIGNALS):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def spawn(words: Sequence[str]) -> subprocess.Popen[bytes]:
        stdout = streams.STDERR if command.keep_stdout_clear else None
        return subprocess.Popen(words, stdout=stdout, close_fds=False, preexec_fn=prepare)  # noqa: PLW1509 (it takes no lock)

    try:
        try:
            return spawn(argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return spawn(["/bin/sh", shutil.which(argv[0]) or argv[0], *argv[1:]])  # it has no #!
    except OSError as error:
        raise InputError(
            f"cannot run {argv[0]}: {error.strerror}", "check the command after --, and PATH"
        ) from None


def is_told_to_stop(seconds: float = 0.02) -> bool:
    """Wait for SIGINT or SIGTERM, and return True if one came. `run` has blocked all signals."""
    return bool(signal.sigtimedwait({signal.SIGINT, signal.SIGTERM}, seconds))
