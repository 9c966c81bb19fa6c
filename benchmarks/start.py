"""What start-up costs: a hit beside `import kernels`, and a miss behind a stalled registry.

pip install kernels
python -m benchmarks.start
"""

import shutil
from statistics import median

from benchmarks.common import kernelpkg, python, workspace
from tests.support import server as faults
from tests.support.processes import mentioning
from tests.support.program import eventually

ROUNDS = 21
TIMED = "import time; {}; began = time.perf_counter(); {}; print(time.perf_counter() - began)"
IMPORTS = {
    "import kernels": "import kernels",
    "import kernelpkg": "import kernelpkg",
    "import kernelpkg and a hit": "import kernelpkg; assert kernelpkg.get('topk').ready",
    "its standard modules alone": "import hashlib, json, pathlib, tomllib, typing",
}
PENDING = "assert kernelpkg.get('{}').state == 'pending'"
MISSES = "; ".join(TIMED.format("import kernelpkg", PENDING.format(n)) for n in ("topk", "moe"))
PROBE = TIMED.format("from kernelpkg.host import probe", "gpus = probe.visible_gpus()")


def compare_imports(title: str, before: str) -> None:
    rounds = [
        {name: python("-c", TIMED.format(before, code)) for name, code in IMPORTS.items()}
        for _ in range(ROUNDS)
    ]
    times = {name: median(float(r[name].output) for r in rounds) * 1e3 for name in IMPORTS}
    print(title)
    for name, ms in times.items():
        memory = max(r[name].megabytes for r in rounds)
        print(f"  {name:<32}{ms:7.1f} ms {memory:6.1f} MB  {ms / times['import kernels']:.3f} x")


def main() -> None:
    with workspace() as work:
        kernelpkg("build", "topk", "--arch", "9.0", "--publish", work / "registry")
        kernelpkg("download-kernels", "topk", "--registry", work / "registry")
        compare_imports("in a new process", "pass")
        compare_imports("after import torch", "import torch")

        misses = []
        for _ in range(ROUNDS):
            shutil.rmtree(work / "cache")
            with faults.serving(work / "registry") as server:
                server.inject(faults.stall)
                env = {"KERNELPKG_REGISTRY": server.url, "KERNELPKG_ALLOW_UNSIGNED": 1}
                misses.append(
                    [float(s) * 1e3 for s in python("-c", MISSES, env=env).output.split()]
                )
                eventually(lambda server=server: server.requests)
                server.closing.set()
                eventually(lambda: not mentioning(work))
        for name, each in zip(
            ("the first miss", "the next"), zip(*misses, strict=True), strict=True
        ):
            print(f"{name + ', registry stalled':<34}{median(each):7.1f} ms, worst {max(each):.1f}")
        probes = [float(python("-c", PROBE).output) * 1e3 for _ in range(ROUNDS)]
        print(f"{'the GPU probe':<34}{median(probes):7.1f} ms, worst {max(probes):.1f}")


if __name__ == "__main__":
    main()
