"""Start an engine in a pod, which here is an empty home and temporary folder, and time it."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.engine_workloads import LOOPBACK_ONLY, QWEN3_0_6B, Workload

BUILD_TOOLS = re.compile(r"gcc|\+\+|clang|nvcc|ptxas|ninja|make|(^|-)(cc|cpp|c89|c99|as|ld)\b")
KERNELPKG = (sys.executable, "-m", "kernelpkg")

Start = dict[str, Any]  # its seconds, its tokens, and kernelpkg's report


def write_model(work: Path) -> None:
    (work / "model").mkdir(parents=True, exist_ok=True)
    (work / "model/config.json").write_text(json.dumps(QWEN3_0_6B))


def new_home(work: Path) -> Path:
    return Path(tempfile.mkdtemp(prefix="pod-", dir=work))


def in_pod(home: Path) -> dict[str, str]:
    """Return the environment of a pod with this home."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    own = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "USER": home.name, "LOGNAME": home.name}
    return os.environ | LOOPBACK_ONLY | own


def kernelpkg_output(work: Path, home: Path, *arguments: str) -> str:
    """Run a kernelpkg command in `work`, as the pod with this home, and return what it prints."""
    return subprocess.check_output([*KERNELPKG, *arguments], env=in_pod(home), cwd=work, text=True)


def manifests_in(recording: Path) -> dict[Path, dict[str, Any]]:
    return {path: tomllib.loads(path.read_text()) for path in recording.glob("*/module.toml")}


def without_compilers(work: Path) -> list[str]:
    """Return a command's prefix that leaves it every program on PATH but the build tools."""
    (programs := work / "programs").mkdir(exist_ok=True)
    for folder in os.get_exec_path():
        for program in Path(folder).glob("*"):
            if not (BUILD_TOOLS.search(program.name) or (programs / program.name).is_symlink()):
                (programs / program.name).symlink_to(program)
    return ["env", f"PATH={programs}", "CUDA_HOME=/nowhere", "CUDA_PATH=/nowhere"]


def start(workload: Workload, work: Path, home: Path, *wrapper: object, linger: float = 0) -> Start:
    """Run the workload in a pod, under `wrapper` if there is one, and return what was seen."""
    with (work / f"{home.name}.log").open("a") as log, tempfile.TemporaryFile() as report:

        def launch(*arguments: object) -> subprocess.Popen[bytes]:
            command = list(map(str, [*wrapper, sys.executable, *arguments]))
            output = report if wrapper else log
            return subprocess.Popen(command, env=in_pod(home), cwd=home, stdout=output, stderr=log)

        began = time.monotonic()
        ended, tokens = workload(work / "model", launch, linger)
        report.seek(0)
        result = {"seconds": ended - began, "tokens": tokens}
        result["report"] = json.loads(report.read() or "{}")
    seen = {key: result["report"].get(key) for key in ("warm", "work")} if wrapper else ""
    print(home.name, f"{ended - began:.1f} s", tokens, seen, flush=True)
    return result


def on_halves(*starts: Callable[[], Start]) -> list[Start]:
    """Run one or two starts at once, each on its own half of the cores."""
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2

    def pinned(position: int) -> Start:
        os.sched_setaffinity(0, cores[position * half :][:half])  # this thread, and its children
        return starts[position]()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(pinned, range(len(starts))))


def summarise(rows: dict[str, list[Start]], warm_rows: list[str]) -> bool:
    """Print each row's median beside the two peers. Return True if tokens and verdicts are right.

    An engine's first restart is slower than its later ones, so of two the faster one counts.
    """
    seconds = {name: [s["seconds"] for s in starts] for name, starts in rows.items()}
    cold, restart = seconds["cold"][0], statistics.median_low(seconds["warm restart"])
    print(f"{'':16}{'s':>7}{'of the restart':>16}{'of cold':>9}   each")
    for name, times in seconds.items():
        median = restart if name == "warm restart" else statistics.median(times)
        each = ", ".join(f"{one:.1f}" for one in times)
        print(f"{name:16}{median:7.1f}{median / restart:16.2f}{median / cold:9.2f}   {each}")
    same = all(s["tokens"] == rows["cold"][0]["tokens"] for row in rows.values() for s in row)
    warm = all(s["report"]["warm"] for name in warm_rows for s in rows[name])
    print(f"the same tokens in every start: {same}; every new pod was warm: {warm}")
    return same and warm
