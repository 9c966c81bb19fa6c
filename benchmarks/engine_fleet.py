"""`benchmarks.engine --fleet`: the first pod pushes to an empty registry, and warms the rest.

Goals: the first pod takes at most 1.03 times the engine's own cold start, a later pod 1.05 times
the warm restart, and a pod with manifests and no bundles 0.6 times the cold start.
"""

import functools
import shutil
from pathlib import Path

from benchmarks.engine_pods import KERNELPKG, Start, new_home, start, summarise, write_model
from benchmarks.engine_workloads import Workload
from kernelpkg.settings import load_settings

APP = "chat"
PUSH_SECONDS = 20


def compare(workload: Workload, work: Path, runs: int) -> bool:
    def pod(registry: str, *flags: str, linger: float = 0) -> Start:
        run = *KERNELPKG, "run", APP, "--registry", work / registry, "--shipped-tuning", "--json"
        return start(workload, work, new_home(work), *run, *flags, "--", linger=linger)

    write_model(work)
    (work / "fleet").mkdir()
    alone = functools.partial(start, workload, work, new_home(work))
    rows: dict[str, list[Start]] = {"cold": [alone()], "warm restart": [], "a later pod": []}
    until_pushed = 2 * load_settings().settle_time + PUSH_SECONDS  # to see late work, and its end
    rows["the first pod"] = [pod("fleet", "--push", linger=until_pushed)]
    for _ in range(runs):
        rows["warm restart"].append(alone())
        rows["a later pod"].append(pod("fleet", "--push"))

    shutil.copytree(work / "fleet", work / "manifests")
    for index in (work / "manifests/index").iterdir():
        if index.stem != APP:
            index.unlink()
    rows["manifests only"] = [pod("manifests")]
    return summarise(rows, ["a later pod"])
