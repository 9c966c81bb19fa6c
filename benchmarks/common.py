"""What the CPU benchmarks share. Run one from the repository's root: python -m benchmarks.NAME"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

# A child starts with its parent's peak memory on record, so a small parent must do the measuring.
_MEASURE = """
import os, subprocess, sys, time
began = time.perf_counter()
_, status, used = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
sys.exit(status != 0)
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str


@contextmanager
def workspace() -> Iterator[Path]:
    """A temporary folder, with an empty cache and a declared H100."""
    with tempfile.TemporaryDirectory(prefix="kernelpkg-benchmark-") as folder:
        for name in [name for name in os.environ if name.startswith("KERNELPKG_")]:
            del os.environ[name]
        os.environ.update(KERNELPKG_CACHE=f"{folder}/cache", KERNELPKG_ARCH="9.0")
        yield Path(folder)


def python(*arguments: object, env: Mapping[str, object] | None = None) -> Cost:
    """Run Python to its end, and say what that cost."""
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)]
    run = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if run.returncode:
        sys.exit(f"{arguments} failed:\n{run.stderr}")
    output, _, figures = run.stdout.rstrip().rpartition("\n")
    seconds, cpu_seconds, megabytes = map(float, figures.split())
    return Cost(seconds, cpu_seconds, megabytes, output)


def kernelpkg(*arguments: object, env: Mapping[str, object] | None = None) -> Cost:
    return python("-m", "kernelpkg", *arguments, env=env)
