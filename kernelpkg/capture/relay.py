"""Stand between a command and whoever signals it or waits for it, until it ends."""

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from kernelpkg.capture.processes import status_fields
from kernelpkg.capture.witness import Witness

SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_SUSPENDING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_CRASHES = {signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}


class Ending(NamedTuple):
    status: int  # as a shell gives it: 128 + N after the signal N
    was_stopped: bool  # by a request, as a server is
    killed_by: int = 0  # the signal, if the command did not exit by itself

    @property
    def failed(self) -> bool:
        return bool(self.status) and not self.was_stopped


class Relay:
    """Passes on each signal that the command has not had already. All must be blocked."""

    def __init__(self, command: int, witness: Witness) -> None:
        self._command = command
        self._witness = witness
        self._was_stopped = False
        self._suspension = 0  # the signal that asked this process to suspend, until it continues
        self._has_suspended_command = False

    def wait(self) -> Ending:
        """Return how the command ended. As a container's process 1, reap orphans meanwhile."""
        while True:
            # With a time limit, as a library's thread may take the SIGCHLD.
            received = signal.sigtimedwait(SIGNALS, 1)
            if received and received.si_signo != signal.SIGCHLD and received.si_pid != os.getpid():
                self._pass_on(received.si_signo)
            while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = changed
                if pid == self._command and os.WIFSTOPPED(status):
                    self._suspend(os.WSTOPSIG(status))
                elif pid == self._command:
                    return self._ending(os.waitstatus_to_exitcode(status))

    def _pass_on(self, number: int) -> None:
        self._was_stopped |= number in _STOPPING - {signal.SIGHUP}  # which may mean reload
        has_it = self._witness.has_seen(number) and os.getpgid(self._command) == os.getpgrp()
        if has_it and number < signal.SIGRTMIN:
            # Two that come together count as one. `timeout` signals its child and then the group.
            signal.sigtimedwait({number}, 0)
        if number in _SUSPENDING:
            self._suspension = number
            self._has_suspended_command |= not has_it
        elif number == signal.SIGCONT:
            has_it &= not self._has_suspended_command
            self._suspension, self._has_suspended_command = 0, False
        if not has_it:
            with suppress(PermissionError):  # it has changed its user
                os.kill(self._command, number)

    def _suspend(self, number: int) -> None:
        """Stop as the command has, so that a shell takes its terminal back after Ctrl-Z.

        Not if only the command was told to: whoever continues it would leave this process stopped.
        """
        pending = signal.sigpending()
        is_expected = self._suspension or pending & _SUSPENDING or _is_in_foreground()
        if is_expected and signal.SIGCONT not in pending:
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            signal.pthread_sigmask(signal.SIG_BLOCK, {number})

    def _ending(self, code: int) -> Ending:
        status = code if code >= 0 else 128 - code
        late = signal.sigpending() & _STOPPING - {signal.SIGHUP}  # it had its own copy sooner
        was_stopped = self._was_stopped or bool(late) or status - 128 in _STOPPING
        return Ending(status, was_stopped and status - 128 not in _CRASHES, max(-code, 0))


def _is_in_foreground() -> bool:
    fields = status_fields()
    return bool(fields) and int(fields[5]) == os.getpgrp()  # the terminal's process group
