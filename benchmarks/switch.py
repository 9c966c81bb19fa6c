"""What a settled switch adds to a call, and whether that stays flat. Needs no GPU.

Goal: at most 0.3 µs, and the same after a million calls as after a thousand.
"""

import os
import resource
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import torch.distributed  # noqa: F401 (as in a server, whose switches watch for a process group)

import kernelpkg

MANIFEST = 'name = "empty"\nversion = "1"\nkind = "files"\nsources = ["files"]\n'
CALLS = 1000


def work(x: object, k: int) -> None:
    pass


def nanoseconds(function: Callable[..., None], call: str) -> float:
    """The best of many short runs, which other processes disturb the least."""
    return min(timeit.repeat(call, globals={"f": function}, number=CALLS, repeat=200)) / CALLS * 1e9


def added(function: Callable[..., None], call: str = "f(None, 8)") -> str:
    return f"{nanoseconds(function, call) - nanoseconds(work, call):4.0f} ns"


def main(folder: Path) -> None:
    os.environ.update(KERNELPKG_CACHE=str(folder / "cache"), KERNELPKG_ARCH="9.0")
    (folder / "files").mkdir()
    (folder / "files/data").touch()
    (folder / "module.toml").write_text(MANIFEST)
    kernelpkg.get(folder).wait()
    fast = kernelpkg.switch(folder, fast=work, fallback=work)
    held = kernelpkg.switch(folder, fast=work, fallback=work, auto=False)
    print(f"on the fast path       {added(fast)}")
    print(f"with a keyword         {added(fast, 'f(None, k=8)')}")
    print(f"on the fallback        {added(held)}")
    assert fast.is_fast and not held.is_fast
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for k in range(1_000_000):
        fast(None, k)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"after a million calls  {added(fast)}, and {grown} kB more memory")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
