"""What the real driver compiles from PTX."""

import subprocess
from pathlib import Path

import pytest

from tests.caches.kit import new_pod, run
from tests.support.program import kernelpkg

PROGRAM = """
#include <cstdio>
__global__ void answer() { printf("%d\\n", 42); }
int main() { answer<<<1, 1>>>(); return cudaDeviceSynchronize(); }
"""


@pytest.mark.gpu
def test_the_drivers_cache_is_recorded_and_served():
    Path("answer.cu").write_text(PROGRAM)
    only_ptx = "-gencode=arch=compute_80,code=compute_80"
    subprocess.run(["nvcc", only_ptx, "answer.cu", "-o", "answer"], check=True)
    assert [work["tool"] for work in run("--", "./answer")[0]["work"]] == ["cuda-driver"]
    kernelpkg("record", "-o", "recorded", "--", "./answer")
    report, printed = run("recorded", "--require-warm", "--", "./answer", env=new_pod("pod"))
    assert "42\n" in printed and report["caches"][0]["seeded"]
