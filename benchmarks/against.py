"""What a build and a hit cost, beside another checkout of kernelpkg.

python -m benchmarks.against CHECKOUT [--rounds N] [MODULE]...
"""

import argparse
import os
from pathlib import Path
from statistics import median

from benchmarks.common import Cost, python, workspace

HERE = Path(__file__).parents[1]
HITS = 41
HIT = "import sys, kernelpkg; assert kernelpkg.get(sys.argv[1]).ready"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("modules", nargs="*", default=["examples/scale", "examples/saxpy"])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_intermixed_args()
    for module in options.modules:
        compare(module, (options.checkout.resolve(), HERE), options.rounds)


def compare(module: str, checkouts: tuple[Path, Path], rounds: int) -> None:
    """Print the median CPU times. The two take turns, and each build has an empty cache."""
    with workspace() as work:

        def run(side: int, cache: int, *arguments: str) -> Cost:
            path = os.pathsep.join([str(checkouts[side]), os.environ.get("PYTHONPATH", "")])
            env = {
                "PYTHONPATH": path.rstrip(os.pathsep),
                "KERNELPKG_CACHE": work / f"{side}-{cache}",
            }
            return python("-P", *arguments, env=env)

        build = "-m", "kernelpkg", "build", module, "--arch=9.0"
        builds = [[run(side, n, *build) for side in (0, 1)] for n in range(rounds)]
        hits = [[run(side, 0, "-c", HIT, module) for side in (0, 1)] for _ in range(HITS)]
    for what, costs in (("build", builds), ("hit", hits)):
        theirs, ours = (median(pair[side].cpu_seconds for pair in costs) for side in (0, 1))
        print(f"{module} {what}: {theirs:.3f} s there, {ours:.3f} s here, {ours / theirs:.2f}x")


if __name__ == "__main__":
    main()
