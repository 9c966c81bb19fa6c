"""The user's COMMAND under `record` and `run`, which must behave as if it ran by itself."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.errors import InputError
from kernelpkg.files import writing_to
from kernelpkg.settings import Settings

_STOPPING = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_FORWARDED = {*_STOPPING, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM}
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


class Wrapper(click.Command):
    """A command whose parameter `argv` is all that follows `--`, untouched."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        if not args[split + 1 :] and not {"-h", "--help"} & set(args):
            ctx.fail("Give the command to run after --, as in: -- python serve.py")
        rest = super().parse_args(ctx, args[:split])
        ctx.params["argv"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "-- COMMAND..."]


class Ending(NamedTuple):
    status: int  # as a shell gives it: 128 + N after the signal N
    was_stopped: bool  # by a request, as a server is


@contextmanager
def work_folder(settings: Settings) -> Iterator[Path]:
    """Private, and on a file system that Triton can load its launchers from."""
    parent = Path(tempfile.gettempdir())
    if os.statvfs(parent).f_flag & os.ST_NOEXEC:
        parent = Cache(settings).folder("runs")
    with writing_to(parent):
        folder = Path(tempfile.mkdtemp(prefix="kernelpkg-run-", dir=parent))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def run(argv: Sequence[str], variables: Mapping[str, str], keep_stdout_clear: bool) -> Ending:
    """Run it in this process group, so that it keeps the terminal, and pass signals on to it."""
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
            was_stopped |= received.si_signo in _STOPPING
            from_keyboard = received.si_code == _SI_KERNEL and received.si_signo != signal.SIGHUP
            if not from_keyboard:  # the terminal has sent that one to the whole group
                os.kill(child.pid, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:  # as a container's process 1, reap all
            if ended[0] == child.pid:
                code = child.returncode = os.waitstatus_to_exitcode(ended[1])
                return Ending(code if code >= 0 else 128 - code, was_stopped)
