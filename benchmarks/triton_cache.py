"""A Triton workload's time to its first result, cold and from a recording. Needs a GPU.

Goal: under another path and with an empty home, no compiles and at least 5 times faster.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORKLOAD = Path(__file__).with_name("triton_workload.py")
KERNELPKG = (sys.executable, "-m", "kernelpkg")


def start(top: Path, name: str, *wrapper: object) -> dict[str, float]:
    """Run a copy of the workload in a folder of its own, with an empty home and cache."""
    (home := top / name / "home").mkdir(parents=True)
    script, result = shutil.copy(WORKLOAD, top / name), top / name / "result.json"
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON", "KERNELPKG", "XDG"))}
    began = time.time()
    command = [*map(str, wrapper), sys.executable, script, result]
    subprocess.run(command, env=kept | {"HOME": str(home)}, check=True)
    times = json.loads(result.read_text())
    return times | {"process": times["ended"] - began}


def main(top: Path) -> None:
    recorded, registry = top / "recorded", top / "registry"
    cold = start(top, "cold", *KERNELPKG, "record", "-o", recorded, "--version", "1", "--")
    publish = [*KERNELPKG, "build", recorded, "--publish", registry]
    subprocess.run(publish, env=os.environ | {"KERNELPKG_CACHE": str(top / "cache")}, check=True)
    shutil.rmtree(recorded)
    cold["process"] = cold["script"]  # a plain cold start would not pay for `record`
    run = "run", "caches/triton==1", "--registry", registry, "--require-warm", "--"
    warm = start(top, "warm", *KERNELPKG, *run)
    assert warm["checksum"] == cold["checksum"]
    print(f"{'':28}{'cold':>8}{'warm':>8}")
    print(f"{'kernels compiled':28}{cold['compiles']:8}{warm['compiles']:8}")
    for key, label in (("work", "from the first call, s"), ("process", "from the command, s")):
        print(
            f"{label:28}{cold[key]:8.2f}{warm[key]:8.2f}{cold[key] / warm[key]:8.1f} times faster"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
