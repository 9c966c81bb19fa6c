"""Under `run` and `record`, a command behaves as it does by itself."""

import os
import pty
import signal
import sys
from pathlib import Path

import pytest

from kernelpkg.cache.scratch import is_gone, process_id
from tests.support.program import eventually, finish, kernelpkg, start

SERVER = """
import os, signal, sys
stopping = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
assert not signal.pthread_sigmask(signal.SIG_BLOCK, stopping)
open(os.environ["CUTE_DSL_CACHE_DIR"] + "/warm.mlir", "w").close()
print(os.getpid(), flush=True)
first = signal.sigwait(stopping)
sys.exit(99 if signal.sigtimedwait(stopping, 0.3) else 40 + first)
"""


def serve(*arguments, **options):
    process = start("-m", "kernelpkg", *arguments, "--", sys.executable, "-c", SERVER, **options)
    return process, int(process.stdout.readline())


def test_arguments_input_and_status_pass_through():
    script = 'cat; printf "[%s]" "$@"; exit 7'
    Path("input").write_text("in")
    with open("input") as stdin:
        arguments = "--help", "a b", "", "--", "$HOME"
        result = kernelpkg("run", "--", "sh", "-c", script, "sh", *arguments, stdin=stdin, code=7)
    assert result.stdout == "in[--help][a b][][--][$HOME]"
    kernelpkg("run", "--", "sh", "-c", "kill -KILL $$", code=128 + signal.SIGKILL)


def test_the_hook_and_the_flags_reach_the_command():
    show = "echo $KERNELPKG_FLASHINFER $KERNELPKG_ARCH"
    assert kernelpkg("run", "--arch", "8.0", "--", "sh", "-c", show).stdout == "1 sm_80\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_passed_on_once(number):
    process, _ = serve("run")
    process.send_signal(number)
    assert "cute-dsl: 0 seeded, 0 served, 1 compiled" in finish(process, 40 + number).stderr
    assert not list(Path("tmpdir").glob("kernelpkg-*"))


def test_ctrl_c_reaches_the_command_once_and_its_recording_is_kept():
    keyboard, terminal = pty.openpty()

    def take_terminal():
        os.setsid()
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    process, _ = serve("record", "-o", "out", stdin=terminal, preexec_fn=take_terminal)
    os.write(keyboard, b"\x03")
    assert "incomplete" not in finish(process, 40 + signal.SIGINT).stderr
    assert Path("out/caches~cute-dsl/files/warm.mlir").exists()
    os.close(keyboard)
    os.close(terminal)


def test_killing_the_wrapper_leaves_no_server_behind():
    process, server = serve("run")
    process.kill()
    finish(process, -signal.SIGKILL)
    eventually(lambda: is_gone(process_id(server)))


def test_bad_input_is_refused_before_the_command_runs():
    assert "after --" in kernelpkg("run", "true", code=2).stderr
    assert "cannot run absent" in kernelpkg("run", "--", "absent", code=1).stderr
    assert "unknown module" in kernelpkg("run", "nonsense", "--", "touch", "ran", code=1).stderr
    kernelpkg("record", "-o", "out", "--name", "a b", "--", "touch", "ran", code=1)
    kernelpkg("record", "-o", "/dev/null/out", "--", "touch", "ran", code=1)
    assert not Path("ran").exists()
