"""Real TileLang, which compiles and loads a kernel for a named target with no GPU."""

import sys
from pathlib import Path

import pytest

from tests.caches.kit import new_pod, run
from tests.support.packages import installed
from tests.support.program import kernelpkg

NEEDS = "z3-solver<4.15.5", "ml-dtypes", "cloudpickle", "psutil"
PROGRAM = """
import tilelang, tilelang.language as T

@T.prim_func
def double(x: T.Tensor((128,), "float32"), y: T.Tensor((128,), "float32")):
    with T.Kernel(1, threads=128):
        for i in T.Parallel(128):
            y[i] = x[i] * 2

target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
assert tilelang.compile(double, target=target).get_kernel_source()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "tvm_ffi"), [("0.1.9", "0.1.9"), ("0.1.11", "0.1.11"), ("0.1.12", "0.1.11")]
)
def test_a_recording_serves_another_home(version, tvm_ffi):
    Path("program.py").write_text(PROGRAM)
    pins = f"tilelang=={version}", f"apache-tvm-ffi=={tvm_ffi}"
    site = installed(f"tilelang-releases/{version}", "--no-deps", *pins, *NEEDS)
    env = {"PYTHONPATH": site, "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}  # or tvm-ffi compiles too
    command = "--", sys.executable, "program.py"
    work = run(*command, env=env | new_pod("cold"))[0]["work"]
    assert work and {item["tool"] for item in work} == {"tilelang"}
    assert "warning" not in kernelpkg("record", "-o", "recorded", *command, env=env).stderr
    report, printed = run("recorded", *command, env=env | new_pod("pod"))
    assert report["warm"] and "begins to compile" not in printed
