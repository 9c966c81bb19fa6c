"""Under `run` and `record`, a command behaves as it does by itself."""

import functools
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.cache.scratch import is_gone, process_id
from tests.support.mounts import KERNELPKG, with_own_mounts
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


COUNTER = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGWINCH})
print(os.getpid(), flush=True)
while signal.sigwait({signal.SIGTERM, signal.SIGWINCH}) == signal.SIGTERM:
    print("twice" if signal.sigtimedwait({signal.SIGTERM}, 0.2) else "once", flush=True)
"""


def test_a_signal_to_the_group_or_to_each_process_arrives_once():
    arguments = "-m", "kernelpkg", "run", "--", sys.executable, "-c", COUNTER
    process = start(*arguments, start_new_session=True)
    process.stdout.readline()
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    eventually(lambda: len(children.read_text().split()) == 2)
    for kill in (os.killpg, os.kill, os.killpg):
        kill(process.pid, signal.SIGTERM)
        assert process.stdout.readline() == "once\n"
    for pid in [*map(int, children.read_text().split()), process.pid]:  # as systemd stops a unit
        os.kill(pid, signal.SIGTERM)
    assert process.stdout.readline() == "once\n"
    process.send_signal(signal.SIGWINCH)
    assert not finish(process).stdout


def test_a_command_that_dies_of_a_signal_is_seen_to():
    kernelpkg("run", "--", "sh", "-c", "kill -TERM $$", code=-signal.SIGTERM)


def test_ignored_signals_and_open_descriptors_are_inherited():
    reading, writing = os.pipe()
    script = f"kill -HUP $$; echo inherited > /proc/self/fd/{writing}"
    ignore = functools.partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    kernelpkg("run", "--", "sh", "-c", script, pass_fds=[writing], preexec_fn=ignore)
    os.close(writing)
    with open(reading) as pipe:
        assert pipe.read() == "inherited\n"


def test_a_reader_sees_the_command_close_its_stdout():
    script = "echo all; exec >&-; read line; exit 7"
    process = start("-m", "kernelpkg", "run", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    assert process.stdout.read() == "all\n"
    finish(process, 7)


def test_a_script_needs_no_interpreter_line():
    Path("script").write_text("exit 7\n")
    Path("script").chmod(0o755)
    kernelpkg("run", "--", "./script", code=7)


def test_the_commands_own_children_die_with_a_killed_run():
    process = start("-m", "kernelpkg", "run", "--", "sh", "-c", "sleep 600 & echo $!; wait")
    rank = int(process.stdout.readline())
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
    eventually(lambda: len(children.read_text().split()) == 2)
    process.kill()
    finish(process, -signal.SIGKILL)
    eventually(lambda: is_gone(process_id(rank)))


def test_as_process_1_orphans_are_reaped_and_the_status_is_kept():
    script = "o=$(sleep 0.1 >&- & echo $!); while [ -e /proc/$o ]; do sleep 0.05; done; exit 7"
    container = "timeout -s KILL 60 unshare --pid --kill-child --mount-proc"
    with_own_mounts(f"{container} {KERNELPKG} run -- sh -c '{script}'", code=7)
