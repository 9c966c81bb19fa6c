"""Time an engine from its launch to its first answers: cold, restarted, and in a new pod.

Needs a GPU, and vLLM or SGLang in this Python. Goal: a new pod, which downloads from a signed
registry, takes at most 1.05 times the warm restart, and the recording 1.03 times the cold start.
Those two take minutes, so a second run in the folder reuses them.
"""

import argparse
import functools
import http.server
import json
import os
import sys
import threading
from pathlib import Path

from benchmarks import engine_fleet
from benchmarks.engine_pods import (
    KERNELPKG,
    kernelpkg_output,
    manifests_in,
    new_home,
    on_halves,
    start,
    summarise,
    without_compilers,
    write_model,
)
from benchmarks.engine_workloads import WORKLOADS, Workload


def modules_in(recording: Path) -> list[object]:
    """Return a recording's modules. A cache is named by its label, so that a pod downloads it."""
    return [
        f"{table['name']}=={table['version']}" if table["kind"] == "files" else path
        for path, table in manifests_in(recording).items()
    ]


def prepare(workload: Workload, work: Path) -> None:
    """Run the cold start beside the recording, and publish the recording."""
    write_model(work)
    record = *KERNELPKG, "record", "--json", "-o", work / "recorded", "--"
    cold, recording = on_halves(
        lambda: start(workload, work, work / "alone"),
        lambda: start(workload, work, work / "recorder", *record),
    )
    run = functools.partial(kernelpkg_output, work, work / "recorder")
    key = run("keygen", "key").strip()
    run("build", "recorded", "--publish", "registry", "--key", "key")
    results = {"cold": cold, "recording": recording, "key": key}
    (work / "prepared.json").write_text(json.dumps(results))


def compare(workload: Workload, work: Path, runs: int) -> bool:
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
    for _ in range(runs):
        rows["warm restart"].append(start(workload, work, work / "alone"))
        for name, prefix in pods.items():
            rows[name].append(start(workload, work, new_home(work), *prefix, *run, *registry))
    return summarise(rows, list(pods))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.engine", description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the pods and their logs")
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="serve")
    parser.add_argument("--runs", type=int, default=3, help="how many warm starts of each kind")
    parser.add_argument("--fleet", action="store_true", help="time `run APP --push` instead")
    given = parser.parse_args()
    chosen = engine_fleet.compare if given.fleet else compare
    sys.exit(not chosen(WORKLOADS[given.workload], given.work.resolve(), given.runs))
