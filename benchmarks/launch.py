"""Host time per launch, beside torch.add and Triton. Needs a GPU.

Goal: no more than torch.add's, and at most half of Triton's.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl

import kernelpkg

SIZE = 1024
CALLS = 400  # few enough that the driver's queue never fills, so the host is all that is timed
ROUNDS = 100


@triton.jit
def triton_scale(x, y, n, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(y + at, 2 * tl.load(x + at, mask=at < n), mask=at < n)


def microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def main() -> None:
    module = kernelpkg.get(Path(__file__).parents[1] / "examples/scale")
    module.wait()
    x, y = torch.randn(2, SIZE, device="cuda")
    bound = module.kernels.scale[4, 256]
    grids = itertools.cycle(range(5, 600))  # more than a kernel remembers
    calls = {
        "kernelpkg": lambda: module.kernels.scale[4, 256](x, y, SIZE),
        "kernelpkg, a new grid": lambda: module.kernels.scale[next(grids), 256](x, y, SIZE),
        "kernelpkg, brackets kept": lambda: bound(x, y, SIZE),
        "torch.add": lambda: torch.add(x, x),
        "torch.add, out=": lambda: torch.add(x, x, out=y),
        "Triton": lambda: triton_scale[(4,)](x, y, SIZE, 256),
    }
    rounds = [{name: microseconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(one[name] for one in rounds) for name in calls}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    for name, own in times.items():
        ratios = (
            f"{own / times['torch.add']:.2f} of torch.add, {own / times['Triton']:.2f} of Triton"
        )
        print(f"{name:26}{own:6.2f} µs   {ratios}")


if __name__ == "__main__":
    main()
