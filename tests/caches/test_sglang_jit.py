"""The JIT of real SGLang releases. Its kernels are loaded, and not launched."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelpkg.host.libraries import toolkit_folders
from tests.caches.kit import NO_COMPILER, new_pod, outcomes, run
from tests.support.packages import installed
from tests.support.program import edit, environment, kernelpkg, start

pytestmark = pytest.mark.slow

PROGRAM = """
import importlib.util, sys, types

# These import the whole engine. Its JIT needs only their folders, and one function.
for name in ("sglang", "sglang.kernels"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
sys.modules["sglang.utils"] = types.SimpleNamespace(is_in_ci=lambda: False)
from sglang.kernels.jit.utils import arch, load_jit

capability = int(sys.argv[1]), 0
if hasattr(arch, "CompileArch"):
    arch.get_compile_arch = lambda *_: arch.CompileArch.for_capability(*capability)
else:
    (chosen := arch.override_jit_cuda_arch(*capability)).__enter__()
module = load_jit("probe", cuda_files=["probe.cuh"], cuda_wrappers=[("probe", "probe")])
print("probe", module.probe())
"""
PROBE = """
#include <sgl_kernel/utils.cuh>
#include <tvm/ffi/function.h>
__global__ void fill(int* out) { *out = SGL_CUDA_ARCH; }
int probe() { return SGL_CUDA_ARCH + 1; }
"""
JIT = "sglang/kernels/jit"
NEEDS = ("aiohttp", "meteorjson", "msgspec", "psutil", "pybase64", "pyzmq")


def command(major=9):
    return "--", sys.executable, "-c", PROGRAM, major


def install(version, site="site"):
    """Copy the Python files and kernel sources of a release, and add a kernel to them."""
    options = "--no-deps", "--only-binary=:all:", "--python-version=3.12"
    release = installed(f"sglang/{version}", *options, f"sglang=={version}")
    skipped = shutil.ignore_patterns("*.so", "*.json", "multimodal_gen", "models", "test")
    shutil.copytree(release, site, ignore=skipped)
    Path(site, JIT, "csrc/probe.cuh").write_text(PROBE)
    return variables(site)


def variables(site):
    others = (
        installed("sglang/needs", *NEEDS),
        installed("tvm-ffi/0.1.11", "apache-tvm-ffi==0.1.11"),
    )
    path = ":".join(map(str, [Path(site).absolute(), *others]))
    return {"PYTHONPATH": path, "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}


@pytest.mark.parametrize("version", ["0.5.17", "0.5.18", "1.0.1"])
def test_a_kernel_is_served_at_another_path_and_for_another_gpu_with_no_compiler(version):
    assert "probe 901" in kernelpkg("record", "-o", "r", *command(), env=install(version)).stdout
    shutil.move("site", "elsewhere")
    env = variables("elsewhere")
    kernelpkg("build", "r", "--arch", "9.0,10.0", "--publish", "registry", env=env)

    for major in (9, 10):
        slim = env | new_pod(f"pod{major}") | NO_COMPILER | {"KERNELPKG_ARCH": f"{major}.0"}
        report, printed = run("r", "--registry", "registry", *command(major), env=slim)
        assert report["warm"] and not report["unused"] and f"probe {major}01" in printed
        assert [outcome for _, outcome in outcomes(report)] == ["served"]

    edit(Path("elsewhere", JIT, "csrc/probe.cuh"), "+ 1", "+ 2")
    report, printed = run("r", "--registry", "registry", *command(), env=env)
    assert [outcome for _, outcome in outcomes(report)] == ["compiled"] and "probe 902" in printed


def test_a_hit_of_sglangs_own_stays_a_hit_and_is_still_recorded():
    runtime = next(p for folder in toolkit_folders() for p in Path(folder).glob("libcudart.so*"))
    Path("libcudart.so").symlink_to(runtime)  # a toolkit from wheels lacks this name
    env = install("1.0.1") | {"LIBRARY_PATH": Path.cwd()}
    subprocess.run(list(map(str, command()[1:])), env=environment(env), check=True)
    report, printed = run(*command(), env=env)
    assert report["warm"] and "probe 901" in printed
    kernelpkg("record", "-o", "r", *command(), env=env)
    assert Path("r/sglang~sgl_kernel_jit_probe/module.toml").is_file()


def test_where_sglang_may_not_compile_neither_does_kernelpkg():
    env = install("1.0.1") | {"SGLANG_CRASH_ON_JIT_COMPILE": "1"}
    _, printed = start("-m", "kernelpkg", "run", *command(), env=env).communicate()
    assert "SGLANG_CRASH_ON_JIT_COMPILE forbids compiling" in printed
