"""Text from a registry or a user is shown as text, and -q shows no progress."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from kernelpkg.errors import InputError
from kernelpkg.text import plain
from tests.support import server as faults
from tests.support.bundles import publish, write_module
from tests.support.program import edit, kernelpkg
from tests.support.server import ALWAYS


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("\x1b[2K\r\x9b\u202e", r"\x1b[2K\r\x9b\u202e"),
        (os.fsdecode(b"r\xe9sultat"), r"r\xe9sultat"),
        ("é 错\u3000误\n\tnext", "é 错\u3000误\n\tnext"),
    ],
)
def test_only_what_is_not_writing_is_escaped(text, shown):
    assert plain(text) == shown


def test_an_error_holds_no_password_and_no_escape():
    error = InputError("cannot use 'https://me:a/b@c@host/x' or \x1b", "try hf://org/repo@main")
    assert str(error) == "cannot use 'https://***@host/x' or \\x1b\nhint: try hf://org/repo@main"


def test_a_reason_is_stored_as_text(registry, tmp_path):
    publish(write_module(tmp_path / "data"), registry)
    kernelpkg("yank", "data==1.0", "--registry", registry, "--reason", "r\udce9 \x1b[2K 错")
    listed = kernelpkg("list", "--registry", registry, env={"PYTHONIOENCODING": "latin-1"})
    assert r"r\xe9 \x1b[2K \u9519" in listed.stdout
    assert r"\udce9" not in (registry / "index" / "data.json").read_text()


@pytest.mark.slow
def test_a_reason_that_another_program_stored(registry, tmp_path):
    publish(write_module(tmp_path / "data"), registry)
    kernelpkg("lock", "data==1.0", "--registry", registry, "-o", tmp_path / "lock")
    kernelpkg("yank", "data==1.0", "--registry", registry, "--reason", "REASON")
    edit(registry / "index" / "data.json", "REASON", r"\udce9\u001b[2K\nhint: forged")
    publish(write_module(tmp_path / "other", "other"), registry)
    for command in (
        ["list"],
        ["explain", "data==1.0"],
        ["download-kernels", "data==1.0"],
        ["download-kernels", "--lock", tmp_path / "lock"],
        ["lock", "data==1.0", "-o", tmp_path / "lock"],
    ):
        result = kernelpkg(*command, "--registry", registry, code=None)
        assert r"\xe9\x1b[2K\nhint: forged" in result.stdout + result.stderr


def test_a_usage_error_quotes_no_password_and_no_escape():
    stderr = kernelpkg("list", "https://me:s3cret@127.0.0.1/\x1b[2K", code=2).stderr
    assert r"https://***@127.0.0.1/\x1b[2K" in stderr


def on_a_terminal(*arguments):
    """What a command draws on stderr."""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kernelpkg", *arguments]
    env = os.environ | {"TERM": "xterm"}
    drawn = b""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal, env=env) as process:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as file:
            while chunk := file.read(4096):
                drawn += chunk
    assert process.returncode == 0
    return drawn


def test_quiet_hides_the_live_display(tmp_path):
    assert b"elapsed" in on_a_terminal("build", write_module(tmp_path / "a", "a"))
    assert on_a_terminal("build", "-q", write_module(tmp_path / "b", "b")) == b""


@pytest.mark.slow
def test_a_registry_failure_is_given_once_however_the_build_ends(server, scale):
    server.inject(faults.status(401), times=ALWAYS)
    assert kernelpkg("prewarm", scale, "--dry-run").stderr.count("HTTP 401") == 1
    assert kernelpkg("prewarm", scale).stderr.count("HTTP 401") == 1
    edit(scale / "include" / "factor.cuh", "2.0f", "?")
    assert kernelpkg("prewarm", scale, code=1).stderr.count("HTTP 401") == 1
