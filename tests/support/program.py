"""Running the real program in real processes. `env` adds variables; None removes one."""

import json
import os
import resource
import subprocess
import sys
import textwrap
import time
from pathlib import Path

REPO = Path(__file__).parents[2]


def environment(env=None):
    merged = os.environ | (env or {})
    return {name: str(value) for name, value in merged.items() if value is not None}


def start(*arguments, env=None, **options):
    """Start Python with these arguments, capturing its output."""
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=environment(env),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def finish(process, code=0, timeout=600):
    """Wait for `process`, which must exit with `code` (any, if None) and print no traceback."""
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert "Traceback (most recent call last)" not in stderr, stderr
    assert code in (None, process.returncode), f"exit {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def kernelpkg(*arguments, code=0, **options):
    result = finish(start("-m", "kernelpkg", *arguments, **options), code)
    if code == 1:
        assert "\nhint: " in result.stderr, result.stderr
    return result


def report(*arguments, **options):
    """The JSON that a command prints."""
    return json.loads(kernelpkg(*arguments, "--json", **options).stdout)


def python(script, *arguments, code=0, **options):
    return finish(start("-c", textwrap.dedent(script), *arguments, **options), code)


def limit(kind, amount):
    """A `preexec_fn` that caps one of a process's resources."""
    return lambda: resource.setrlimit(kind, (amount, amount))


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def eventually(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result
