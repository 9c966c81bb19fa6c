"""`benchmarks.engine --fleet`: the first pod pushes to an empty registry, and warms the rest.

Goals: the first pod takes at most 1.03 times the engine's own cold start, a later pod 1.05 times
the warm restart, and a pod with manifests and no bundles 0.6 times the cold start. Every start has
half of the cores, so that those which compile can run in pairs.
"""

import functools
import json
import shutil
from pathlib import Path

from benchmarks.engine_pods import (
    KERNELPKG,
    Start,
    kernelpkg_output,
    manifests_in,
    new_home,
    on_halves,
    start,
    summarise,
    write_model,
)
from benchmarks.engine_workloads import Workload
from kernelpkg.settings import load_settings

APP = "chat"
PUSH_SECONDS = 20


def compare(workload: Workload, work: Path, runs: int) -> bool:
    def pod(*arguments: object, linger: float = 0) -> Start:
        run = *KERNELPKG, "run", *arguments, "--shipped-tuning", "--json", "--"
        return start(workload, work, new_home(work), *run, linger=linger)

    alone = functools.partial(start, workload, work, work / "alone")
    pushing = functools.partial(
        pod, APP, "--registry", work / "fleet", "--push", "--key", work / "key"
    )
    if not (first := work / "first.json").exists():
        write_model(work)
        (work / "fleet").mkdir()
        kernelpkg_output(work, work / "operator", "keygen", "key")
        until_pushed = 2 * load_settings().settle_time + PUSH_SECONDS  # late work settles too
        first.write_text(json.dumps(on_halves(alone, lambda: pushing(linger=until_pushed))))
    cold, first_pod = json.loads(first.read_text())
    rows = {"cold": [cold], "the first pod": [first_pod]}

    manifests, registry = _jit_manifests(work), _without_modules(work)
    bare, cached = on_halves(lambda: pod(*manifests), lambda: pod(APP, "--registry", registry))
    rows |= {"manifests only": [bare], "and the caches": [cached]}

    rows |= {"warm restart": [], "a later pod": []}
    for _ in range(runs):
        rows["warm restart"] += on_halves(alone)
        rows["a later pod"] += on_halves(pushing)
    return summarise(rows, ["a later pod"])


def _jit_manifests(work: Path) -> list[Path]:
    """Return the APP's manifests without its caches, which is what a new kind of GPU gets."""
    download = "download-kernels", APP, "--registry", "fleet", "--json"
    listed = kernelpkg_output(work, work / "operator", *download)
    (version,) = (module for module in json.loads(listed)["modules"] if module["name"] == APP)
    manifests = manifests_in(Path(version["path"]))
    return [path for path, table in manifests.items() if table["kind"] != "files"]


def _without_modules(work: Path) -> Path:
    """Return a registry with the APP and none of its modules, as a patched header leaves it."""
    registry = shutil.copytree(work / "fleet", work / "no-modules", dirs_exist_ok=True)
    for index in (registry / "index").iterdir():
        if index.stem != APP:
            index.unlink()
    return registry
