"""200 misses in one program, beside `download-kernels` for the same modules.

python -m benchmarks.misses
"""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.common import Cost, kernelpkg, python, workspace
from tests.support import server as faults
from tests.support.bundles import noise, publish, write_module
from tests.support.processes import mentioning
from tests.support.program import eventually

MODULES, ROUNDS = 200, 5
SHAPES = [(10_000, 0.0), (2_000_000, 0.0), (2_000_000, 0.05)]  # a module's bytes, a reply's delay
GET = """
import kernelpkg, sys
assert all(module.wait(600) for module in [kernelpkg.get(name) for name in sys.argv[1:]])
"""


def misses(names: list[str], cache: Path) -> tuple[Cost, int, float]:
    """Get the modules. Return the cost, and the most processes and megabytes, with the caller's."""
    processes, megabytes = 0, 0.0
    with ThreadPoolExecutor(1) as thread:
        caller = thread.submit(python, "-c", GET, *names)
        while not caller.done():
            workers = mentioning(cache)
            processes = max(processes, 1 + len(workers))
            megabytes = max(megabytes, sum(map(peak_megabytes, workers)))
            time.sleep(0.25)
    megabytes = max(megabytes, sum(map(peak_megabytes, mentioning(cache))))
    eventually(lambda: not mentioning(cache))
    return caller.result(), processes, megabytes + caller.result().megabytes


def peak_megabytes(pid: int) -> float:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024e-6
    return 0


def compare(size: int, delay: float) -> None:
    def late(handler: faults.Handler) -> None:
        time.sleep(delay)
        faults.honest(handler)

    with workspace() as work, faults.serving(work / "registry") as server:
        for number in range(MODULES):
            files = {"module.bin": noise(size, number)}
            publish(write_module(work / "sources", f"m{number}", files=files), server.root)
        server.inject(late, times=faults.ALWAYS)
        os.environ.update(KERNELPKG_REGISTRY=server.url, KERNELPKG_ALLOW_UNSIGNED="1")
        names, rounds = [f"m{number}==1.0" for number in range(MODULES)], []
        for _ in range(ROUNDS):
            peer = kernelpkg("download-kernels", *names).seconds
            shutil.rmtree(work / "cache")
            cost, processes, megabytes = misses(names, work / "cache")
            shutil.rmtree(work / "cache")
            rounds.append((peer, cost.seconds, cost.seconds / peer, processes, megabytes))
    *times, counts, sizes = zip(*rounds, strict=True)
    peer, seconds, ratio = map(median, times)
    print(
        f"{size / 1e6:g} MB each, replies after {delay * 1e3:g} ms: download-kernels {peer:.1f} s, "
        f"get() {seconds:.1f} s, {ratio:.2f} x, {max(counts)} processes, {max(sizes):.0f} MB"
    )


if __name__ == "__main__":
    for shape in SHAPES:
        compare(*shape)
