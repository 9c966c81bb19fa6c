"""Time an engine from its launch to its first answers: cold, restarted, and in a new pod.

    python -m benchmarks.engine WORK_FOLDER [serve | script | sglang]

Needs a GPU, and vLLM or SGLang in this Python. Goal: a new pod, which downloads from a signed
registry, takes at most 1.05 times the warm restart. A pod here is an empty home and temporary
folder. The cold start and the recording take minutes, so a second run in the folder reuses them.
"""

import functools
import http.server
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.engine_workloads import LOOPBACK_ONLY, QWEN3_0_6B, WORKLOADS, Workload

RUNS = 3
BUILD_TOOLS = re.compile(r"gcc|\+\+|clang|nvcc|ptxas|ninja|make|(^|-)(cc|cpp|c89|c99|as|ld)\b")
KERNELPKG = (sys.executable, "-m", "kernelpkg")


def in_pod(home: Path) -> dict[str, str]:
    """Return the environment of a pod with this home."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    own = {"HOME": str(home), "TMPDIR": str(home / "tmp"), "USER": home.name, "LOGNAME": home.name}
    return os.environ | LOOPBACK_ONLY | own


def without_compilers(work: Path) -> list[str]:
    """Return a command's prefix that leaves it every program on PATH but the build tools."""
    (programs := work / "programs").mkdir(exist_ok=True)
    for folder in os.get_exec_path():
        for program in Path(folder).glob("*"):
            if not (BUILD_TOOLS.search(program.name) or (programs / program.name).is_symlink()):
                (programs / program.name).symlink_to(program)
    return ["env", f"PATH={programs}", "CUDA_HOME=/nowhere", "CUDA_PATH=/nowhere"]


def modules_in(recording: Path) -> list[object]:
    """Return a recording's modules. A cache is named by its label, so that a pod downloads it."""
    manifests = {path: tomllib.loads(path.read_text()) for path in recording.glob("*/module.toml")}
    return [
        f"{table['name']}=={table['version']}" if table["kind"] == "files" else path
        for path, table in manifests.items()
    ]


def start(workload: Workload, work: Path, home: Path, *wrapper: object) -> dict[str, Any]:
    """Run the workload in a pod, under `wrapper` if there is one, and return what was seen."""
    with (work / f"{home.name}.log").open("a") as log, tempfile.TemporaryFile() as report:

        def launch(*arguments: object) -> subprocess.Popen[bytes]:
            command = list(map(str, [*wrapper, sys.executable, *arguments]))
            output = report if wrapper else log
            return subprocess.Popen(command, env=in_pod(home), cwd=home, stdout=output, stderr=log)

        began = time.monotonic()
        ended, tokens = workload(work / "model", launch)
        report.seek(0)
        result = {"seconds": ended - began, "tokens": tokens}
        result["report"] = json.loads(report.read() or "{}")
    print(home.name, f"{ended - began:.1f} s", result["report"].get("work") or "", flush=True)
    return result


def prepare(workload: Workload, work: Path) -> None:
    """Run the cold start beside the recording, and publish the recording."""
    (work / "model").mkdir(parents=True, exist_ok=True)
    (work / "model/config.json").write_text(json.dumps(QWEN3_0_6B))
    record = *KERNELPKG, "record", "--json", "-o", work / "recorded", "--"
    with ThreadPoolExecutor() as pool:
        cold = pool.submit(start, workload, work, work / "alone")
        recording = start(workload, work, work / "recorder", *record)
    run = functools.partial(
        subprocess.run, env=in_pod(work / "recorder"), cwd=work, check=True, stdout=subprocess.PIPE
    )
    key = run([*KERNELPKG, "keygen", "key"]).stdout.decode().strip()
    run([*KERNELPKG, "build", "recorded", "--publish", "registry", "--key", "key"])
    results = {"cold": cold.result(), "recording": recording, "key": key}
    (work / "prepared.json").write_text(json.dumps(results))


def main(workload: Workload, work: Path) -> None:
    if not (work / "prepared.json").exists():
        prepare(workload, work)
    prepared = json.loads((work / "prepared.json").read_text())
    os.environ["KERNELPKG_TRUSTED_KEYS"] = prepared["key"]
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=work / "registry")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), files)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    run = *KERNELPKG, "run", *modules_in(work / "recorded"), "--shipped-tuning", "--json"
    registry = "--registry", f"http://127.0.0.1:{server.server_port}", "--"

    rows = {"cold": [prepared["cold"]], "under record": [prepared["recording"]]}
    pods: dict[str, list[str]] = {"new pod": []}
    if workload is WORKLOADS["sglang"]:  # vLLM's key has CUDA_HOME in it
        pods["no compiler"] = without_compilers(work)
    rows |= {name: [] for name in ("warm restart", *pods)}
    for _ in range(RUNS):
        for name, prefix in pods.items():
            home = Path(tempfile.mkdtemp(prefix="pod-", dir=work))
            rows[name].append(start(workload, work, home, *prefix, *run, *registry))
        rows["warm restart"].append(start(workload, work, work / "alone"))

    # An engine's first restart is slower than its later ones, which would flatter a mean.
    medians = {
        name: statistics.median(s["seconds"] for s in starts) for name, starts in rows.items()
    }
    for name, starts in rows.items():
        each = ", ".join(f"{s['seconds']:.1f}" for s in starts)
        ratio = medians[name] / medians["warm restart"]
        print(f"{name:14}{medians[name]:7.1f} s{ratio:7.2f}   {each}")
    same = all(s["tokens"] == prepared["cold"]["tokens"] for row in rows.values() for s in row)
    warm = all(s["report"]["warm"] for name in pods for s in rows[name])
    print(f"the same tokens in every start: {same}; every new pod was warm: {warm}")
    sys.exit(not (same and warm))


if __name__ == "__main__":
    main(WORKLOADS[sys.argv[2] if sys.argv[2:] else "serve"], Path(sys.argv[1]).resolve())
