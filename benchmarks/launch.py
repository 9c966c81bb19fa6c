"""Host time per launch, by the native launcher and in Python, beside torch.add and Triton.

Needs a GPU and g++. Goal: at most 0.6 of torch.add's, and 0.8 with a new grid.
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
from kernelpkg.runtime import native

SIZE = 1024
CALLS = 400  # few enough that the driver's queue never fills, so the host is all that is timed
ROUNDS = 100
SCALE = Path(__file__).parents[1] / "examples/scale"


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


def launches(path: str, x: torch.Tensor, y: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Return the calls to time, of a kernel that is held to one path."""
    native.launcher = native.NativeLauncher(is_wanted=path == "native")
    module = kernelpkg.get(SCALE)
    bound = module.kernels.scale[4, 256]
    bound(x, y.zero_(), SIZE)
    assert torch.equal(y, 2 * x) and native.launcher.is_loaded == (path == "native")
    grids = itertools.cycle(range(5, 600))  # more than a kernel remembers
    return {
        path: lambda: module.kernels.scale[4, 256](x, y, SIZE),
        f"{path}, a new grid": lambda: module.kernels.scale[next(grids), 256](x, y, SIZE),
        f"{path}, brackets kept": lambda: bound(x, y, SIZE),
    }


def main() -> None:
    for module in [kernelpkg.get(SCALE), kernelpkg.get(native.MANIFEST)]:
        module.wait()
    x, y = torch.randn(2, SIZE, device="cuda")
    calls = {
        **launches("native", x, y),
        **launches("Python", x, y),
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
