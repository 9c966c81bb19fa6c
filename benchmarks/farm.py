"""How close the build farm comes to its bounds.

    python benchmarks/farm.py cold [MODULE]... [--arch LIST]
    python benchmarks/farm.py peer                  needs FlashInfer and ninja
    python benchmarks/farm.py idle
    python benchmarks/farm.py project TIMES.json... --units N --targets N

Each builds in a new cache, with the real command.
"""

import argparse
import itertools
import json
import os
import resource
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from build_farm.schedule.resources import available
from build_farm.schedule.sharing import time_in_turn
from build_farm.toolchains.find import find_toolchains
from build_farm.toolchains.toolchain import Need, choose
from kernelpkg.cache.layers import Cache
from kernelpkg.settings import Settings

SCALE = Path(__file__).parents[1] / "examples" / "scale"
PEER_MODULES = ("flashinfer/sparse_metadata", "flashinfer/moe_routing")
PEER = """
from flashinfer import jit
from flashinfer.jit.dsv3_optimizations import gen_dsv3_fused_routing_module as routing
metadata = jit.gen_prims_ts_q_token_kv_block_sparse_metadata_module
jit.build_jit_specs([metadata(), routing()], skip_prebuilt=False)
"""


class Cost(NamedTuple):
    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:.2f} s, {self.cpu:.2f} CPU-s"


def run(*arguments: object, env: Mapping[str, object]) -> Cost:
    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    variables = os.environ | {name: str(value) for name, value in env.items()}
    start, used = time.perf_counter(), cpu()
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return Cost(time.perf_counter() - start, cpu() - used)


def build(top: Path, *arguments: object) -> Cost:
    env = {"KERNELPKG_CACHE": top / "cache", **flashinfer_variables(top / "ours")}
    return run("-m", "kernelpkg", "build", *arguments, env=env)


def flashinfer_variables(workspace: Path) -> dict[str, object]:
    return {
        "FLASHINFER_WORKSPACE_BASE": workspace,
        "FLASHINFER_CUDA_ARCH_LIST": "9.0a",
        "FLASHINFER_NO_DOWNLOAD": 1,
        "FLASHINFER_CUBINS_REPOSITORY": workspace,
    }


def cold(top: Path, modules: list[str], archs: str) -> Cost:
    """The bound is the longest unit or all the units' CPU time over the cores, if that is more."""
    cost = build(top, *modules, "--arch", archs, "--trace", top / "trace")
    units: dict[tuple[str, str], float] = {}
    for event in json.loads((top / "trace").read_text())["traceEvents"]:
        if event["ph"] == "X":
            unit = event["args"]["cell"], event["args"]["source"]
            units[unit] = units.get(unit, 0) + event["args"]["cpu_seconds"]
    cores, longest, total = available().cpus, max(units.values()), sum(units.values())
    print(f"kernelpkg: {cost}; {len(units)} tasks, longest {longest:.1f} s, {total:.1f} s in all")
    print(f"{cost.wall / max(longest, total / cores):.2f} times the bound on {cores} cores")
    return cost


def peer(top: Path) -> None:
    """FlashInfer's builder needs a libcuda to link, and the wheels' headers on its path."""
    (top / "empty.c").touch()
    subprocess.run(["gcc", "-shared", "empty.c", "-o", "libcuda.so"], cwd=top, check=True)
    (top / "include").mkdir()
    for header in Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/*"):
        if header.name.startswith(("cublas", "curand")):
            shutil.copy(header, top / "include")
    env = {"LIBRARY_PATH": top, "CPATH": top / "include", **flashinfer_variables(top / "theirs")}
    nvcc = choose(find_toolchains(Cache(Settings(cache=top / "other"))), Need("library"))
    env["CUDA_HOME"] = Path(nvcc.environment["CICC_PATH"]).resolve().parents[1]
    theirs = run("-c", PEER, env=env)
    print(f"FlashInfer: {theirs}")
    ours = cold(top, list(PEER_MODULES), "9.0a")
    print(f"{ours.wall / theirs.wall:.2f} of its time, {ours.cpu / theirs.cpu:.2f} of its CPU time")


def idle(top: Path) -> None:
    """Copies of one module under many names, so that setting up compiles only five units."""
    made = 0
    for cells in (100, 300, 1000):
        for number in range(made, made := cells // 5):
            copy = Path(shutil.copytree(SCALE, top / "modules" / str(number)), "module.toml")
            copy.write_text(copy.read_text().replace('name = "scale"', f'name = "m{number}"'))
        for name, where in (("cache", ()), ("registry", ("--publish", top / "registry"))):
            arguments = top / "modules", "--arch", "7.5,8.0,8.6,8.9,9.0", *where
            build(top, *arguments)
            runs = sorted(build(top, *arguments) for _ in range(3))
            print(f"{cells:5} cells, all in the {name}: {runs[1]}")


def project(files: list[Path], units: int, targets: int) -> None:
    """Schedule, longest first, a matrix whose units take the measured times in turn."""
    measured = [
        max(seconds for seconds, _memory in costs.values())
        for file in files
        for costs in json.loads(file.read_text())["units"].values()
    ]
    longest, *usual = sorted(measured, reverse=True)
    one_target = [longest, *itertools.islice(itertools.cycle(usual), units - 1)]
    matrix = sorted(one_target * targets, reverse=True)
    print(f"{len(measured)} measured units: longest {longest:.0f} s, others' mean", end=" ")
    print(f"{statistics.mean(usual):.0f} s; the matrix is {sum(matrix) / 3600:.0f} CPU-hours")
    for cores in (64, 1024):
        print(f"projected on {cores} cores: {time_in_turn(matrix, cores) / 60:.0f} minutes")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("what", choices=["cold", "peer", "idle", "project"])
    parser.add_argument("items", nargs="*")
    parser.add_argument("--arch", default="8.0,9.0,10.0,12.0")
    parser.add_argument("--units", type=int, default=1000, help="for each target")
    parser.add_argument("--targets", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        match options.what:
            case "cold":
                cold(Path(folder), options.items, options.arch)
            case "peer":
                peer(Path(folder))
            case "idle":
                idle(Path(folder))
            case _:
                project(list(map(Path, options.items)), options.units, options.targets)


if __name__ == "__main__":
    main()
