"""Run the user's command so that it behaves as it does alone: its input, signals and status."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from kernelpkg.errors import InputError

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_FORWARDED = {*_STOPPING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


class Ending(NamedTuple):
    status: int  # as a shell gives it: 128 + N after the signal N
    was_stopped: bool  # by a request, as a server is

    @property
    def failed(self) -> bool:
        return bool(self.status) and not self.was_stopped


def run(
    argv: Sequence[str],
    variables: Mapping[str, str],
    keep_stdout_clear: bool,
    on_start: Callable[[int], None],
) -> Ending:
    """Run a command in this process group, so that it keeps the terminal, and pass on signals.

    `on_start` is given its pid. Threads that are started there cannot take its signals.
    """
    forwarded = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    awaited = {*forwarded, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the status would be lost
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    prctl = ctypes.CDLL(None).prctl

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    try:
        try:
            child = subprocess.Popen(
                argv,
                env=os.environ | dict(variables),
                stdout=sys.stderr if keep_stdout_clear else None,
                close_fds=False,
                preexec_fn=prepare,  # noqa: PLW1509 (it takes no lock)
            )
        except OSError as error:
            raise InputError(
                f"cannot run {argv[0]}: {error.strerror}", "check the command after --, and PATH"
            ) from None
        on_start(child.pid)
        return _supervise(child, awaited)
    finally:
        while signal.sigtimedwait(awaited, 0):
            pass  # too late for the command, and no reason to lose its report
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _supervise(child: subprocess.Popen[bytes], awaited: set[signal.Signals]) -> Ending:
    was_stopped = False
    while True:
        # With a time limit, as a library's thread may take the SIGCHLD.
        if (received := signal.sigtimedwait(awaited, 1)) and received.si_signo != signal.SIGCHLD:
            was_stopped |= received.si_signo in _STOPPING - {signal.SIGHUP}  # which may mean reload
            from_keyboard = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
            if not from_keyboard:  # the terminal has sent that one to the whole group
                os.kill(child.pid, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # as a container's process 1, reap all
            if ended[0] == child.pid:
                code = child.returncode = os.waitstatus_to_exitcode(ended[1])
                status = code if code >= 0 else 128 - code
                was_stopped |= status - 128 in _STOPPING
                return Ending(status, was_stopped and status - 128 not in _CRASHES)
