"""What `kernelpkg run` adds to a command whose bundles are cached, beside `cp -r` of their files.

python -m benchmarks.run_overhead [FILES...]

The goals are 0.3 s with a few files to seed, and 1 s with 20,000. The registry never answers.
"""

import os
import sys
from pathlib import Path
from statistics import median

from benchmarks.common import Cost, kernelpkg, python, workspace
from tests.support import server as faults
from tests.support.bundles import noise, write_module

ROUNDS = 5
FILE_BYTES = 2000
FILES_IN_AN_ENTRY = 8  # as a kernel has in Triton's cache
EXEC = "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
COMMAND = sys.executable, "-c", "pass"


def publish(work: Path, count: int) -> str:
    """Cache a recording of `count` files, and return its name and version."""
    names = (f"cache/kernel.{n // FILES_IN_AN_ENTRY}/{n}.cubin" for n in range(count))
    files = {name: noise(FILE_BYTES, name) for name in names}
    write_module(work / f"recorded-{count}", "caches/deepgemm", str(count), files)
    kernelpkg("build", work / f"recorded-{count}", "--publish", work / "registry")
    kernelpkg("download-kernels", f"caches/deepgemm=={count}", "--registry", work / "registry")
    return f"caches/deepgemm=={count}"


def one_round(work: Path, module: str, count: int, number: int) -> dict[str, Cost]:
    def pod(name: str) -> Path:
        (home := work / f"{name}-{count}-{number}").mkdir()
        os.sync()  # or this start pays for writing out the last one's files
        return home

    def start(module: object, home: Path) -> Cost:
        return kernelpkg("run", module, "--require-warm", "--", *COMMAND, env={"HOME": home})

    recording = work / f"recorded-{count}"
    costs = {"alone": python(*COMMAND[1:]), "a new pod": start(module, home := pod("new"))}
    assert sum(len(names) for _, _, names in os.walk(home)) == count
    costs["a restart"] = start(module, home)
    costs["a new pod, from a folder"] = start(recording, pod("folder"))
    costs["cp -r"] = python("-c", EXEC, "cp", "-r", recording, pod("copy"))
    return costs


def main(counts: list[int]) -> None:
    with workspace() as work, faults.serving(work / "registry") as server:
        modules = {count: publish(work, count) for count in counts}
        server.inject(faults.stall, times=faults.ALWAYS)
        os.environ["KERNELPKG_REGISTRY"] = server.url
        print(
            f"{len(os.sched_getaffinity(0))} cores; the median of {ROUNDS}, less the command alone"
        )
        for count, module in modules.items():
            rounds = [one_round(work, module, count, number) for number in range(ROUNDS)]
            for name in list(rounds[0])[1:]:
                added = [r[name].seconds - r["alone"].seconds for r in rounds]
                cpu = median(r[name].cpu_seconds - r["alone"].cpu_seconds for r in rounds)
                figures = f"{median(added):5.2f} s (best {min(added):.2f}) {cpu:5.2f} CPU-s"
                print(f"{count:>7,} files  {name:<26}{figures}")
        assert not server.requests


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [40, 20_000])
