"""Real builds of torch's `cpp_extension`, under `record` and `run`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.caches.kit import NO_COMPILER, new_pod, outcomes, run
from tests.support.program import environment, kernelpkg, start

# As the engines build their NCCL allocator: in TMPDIR itself, and then opened by its path.
ALLOCATOR = """
import ctypes, os, pathlib, tempfile
from torch.utils.cpp_extension import load_inline
path = load_inline(
    "allocator",
    '''#include <c10/macros/Macros.h>
       #include <base.h>
       namespace c10 { int GetCurrentNUMANode(); }
       extern "C" int answer() { return BASE + STEP + (c10::GetCurrentNUMANode() < -9); }''',
    extra_cflags=["-DSTEP=" + os.environ.get("STEP", "1")],
    extra_include_paths=[str(pathlib.Path(__file__).with_name("include"))],
    build_directory=tempfile.gettempdir(),
    is_python_module=False,
    no_implicit_headers=True,
)
print("answer", ctypes.CDLL(f"{tempfile.gettempdir()}/allocator.so").answer())
"""
COMMAND = "--", sys.executable, "app/main.py"


@pytest.fixture
def base():
    Path("app/include").mkdir(parents=True)
    Path("app/main.py").write_text(ALLOCATOR)
    (header := Path("app/include/base.h")).write_text("#define BASE 41\n")
    return header


def test_an_inline_build_is_served_in_a_pod_with_no_compiler(base):
    assert "answer 42" in kernelpkg("record", "-o", "recorded", *COMMAND).stdout
    kernelpkg("build", "recorded", "--publish", "registry")
    command = "recorded", "--registry", "registry", *COMMAND
    report, printed = run(*command, env=new_pod("pod") | NO_COMPILER)
    assert report["warm"] and "answer 42" in printed
    assert outcomes(report) == [("torch/allocator", "served")]

    (record,) = Path("pod/cache").rglob("bundle.json")
    bundle = json.loads(record.read_text())
    assert {"package:torch", "file:torch/version.py"} <= bundle["requires"].keys()
    assert "tvm-ffi" not in bundle["requires"]
    assert not [ref for ref in bundle["inputs"]["files"] if ref.endswith(".so")]

    base.write_text("#define BASE 50\n")
    report, printed = run(*command, env=new_pod("edited"))
    assert outcomes(report) == [("torch/allocator", "compiled")] and "answer 51" in printed


@pytest.mark.slow
def test_torch_keeps_its_own_hit_and_never_takes_a_served_library_for_its_own(base):
    def alone():
        return subprocess.check_output(COMMAND[1:], env=environment({}), text=True)

    assert alone() == "answer 42\n"
    assert run(*COMMAND)[0]["warm"]
    assert "answer 43" in run(*COMMAND, env={"STEP": "2"})[1]
    assert alone() == "answer 42\n"


@pytest.mark.slow
def test_a_build_that_is_left_to_torch_fails_as_it_would_alone(base):
    env = NO_COMPILER | {"CPATH": base.parent.parent.absolute()}
    _, printed = start("-m", "kernelpkg", "run", *COMMAND, env=env).communicate()
    assert "torch/allocator is left to torch: CPATH is set" in printed
    assert "Ninja is required" in printed


MODULE = """
import torch
from torch.utils.cpp_extension import load_inline
module = load_inline("twice", "at::Tensor twice(at::Tensor x) { return x * 2; }", functions="twice")
print("sum", module.twice(torch.arange(4)).sum().item())
"""
CUDA = """
import torch
from torch.utils.cpp_extension import load_inline
module = load_inline(
    "twice",
    "at::Tensor twice(at::Tensor x);",
    '''__global__ void scale(float* x) { x[threadIdx.x] *= 2; }
       at::Tensor twice(at::Tensor x) {
         scale<<<1, x.numel()>>>(x.data_ptr<float>());
         return x;
       }''',
    functions="twice",
)
print("sum", int(module.twice(torch.arange(4.0, device="cuda")).sum()))
"""


@pytest.mark.parametrize(
    "program",
    [
        pytest.param(MODULE, id="cpu", marks=pytest.mark.slow),
        pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_python_module_is_served_and_computes(program):
    command = "--", sys.executable, "-c", program
    assert "sum 12" in kernelpkg("record", "-o", "recorded", *command).stdout
    kernelpkg("build", "recorded", "--publish", "registry")
    pod = new_pod("pod") | NO_COMPILER | {"CUDA_HOME": "/nowhere"}
    report, printed = run("recorded", "--registry", "registry", *command, env=pod)
    assert report["warm"] and "sum 12" in printed
    assert outcomes(report) == [("torch/twice", "served")]
