"""DeepGEMM's real cache code, in the folder that the real vLLM or SGLang chooses.

DeepGEMM needs a GPU to compute a key. Its cache is a header that needs none, so a small program
is built around that.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.caches.kit import new_pod, run
from tests.support.packages import install_vllm, installed
from tests.support.program import finish, kernelpkg, start

pytestmark = pytest.mark.slow

SOURCES = {
    "main.cpp": """
#include <cstdio>
#include <deep_jit/cache/disk.hpp>
int main() {
  auto entry = deep_jit::DiskCache::from_env(deep_jit::Env("DG")).entry("gemm", "01ab");
  std::puts(entry.hit ? "KERNEL hit" : "KERNEL compiled");
  if (!entry.hit) deep_jit::write_file_sync(entry.path / "kernel.cubin", "code");
  entry.commit();
}
""",
    # These two spare it GCC 13 and elfutils.
    "format": """
#define FMT_HEADER_ONLY
#include <fmt/format.h>
namespace std { using fmt::format; }
""",
    "deep_jit/utils/exception.hpp": """
#include <cstdlib>
#define DJ_PANIC(...) std::abort()
#define DJ_HOST_ASSERT(condition, ...) ((condition) ? void() : std::abort())
#define DJ_STATIC_ASSERT(...) static_assert(__VA_ARGS__)
""",
}
SET_UP = {
    "alone": "",
    "vllm": "from vllm.utils.deep_gemm import _lazy_init; _lazy_init()",
    # The module that sets the variable imports the whole engine, so only that statement is run.
    "sglang": """
import ast, importlib.util, pathlib
sys.modules["sglang"] = package = importlib.util.module_from_spec(importlib.util.find_spec("sglang"))
from sglang.srt.environ import envs
path = pathlib.Path(*package.__path__, "srt/layers/deep_gemm_wrapper/compile_utils.py")
statements = map(ast.unparse, ast.parse(path.read_text()).body)
exec(next(text for text in statements if text.startswith("os.environ['DG_JIT_CACHE_DIR']")))
""",  # noqa: E501
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the package `deep_gemm`: its real headers, and the program `gemm`."""
    release = installed("deepgemm", "--no-deps", "sgl-deep-gemm==0.2.5") / "deep_gemm/include"
    site = tmp_path_factory.mktemp("deepgemm")
    for name, text in {**SOURCES, "deep_gemm/__init__.py": ""}.items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    (site / "deep_gemm/include").symlink_to(release)
    (site / "sgl_deep_gemm-0.2.5.dist-info").mkdir()
    fmt = Path(find_spec("torch").origin).with_name("include")
    flags = "-std=c++20", f"-I{site}", f"-I{release}", f"-I{fmt}"
    subprocess.run(["g++", *flags, "main.cpp", "-o", "gemm"], cwd=site, check=True)
    return site


def engine_folders(engine, version):
    if engine == "vllm":
        return install_vllm(version)
    options = "--no-deps", "--only-binary=:all:", "--python-version=3.12"
    return [installed(f"sglang/{version}", *options, f"sglang=={version}")] if version else []


@pytest.mark.parametrize(
    ("engine", "version", "folder"),
    [
        ("alone", "", ".dj"),
        ("vllm", "0.25.1", ".cache/vllm/deep_gemm"),
        ("vllm", "0.35.0", ".cache/vllm/deep_gemm"),
        ("sglang", "0.5.17", ".cache/deep_gemm"),
        ("sglang", "1.0.1", ".cache/sglang/deep_gemm"),
    ],
)
def test_a_machine_that_is_warm_records_a_kernel_for_a_new_pod(site, engine, version, folder):
    path = os.pathsep.join(map(str, [site, *engine_folders(engine, version)]))
    env = {"PYTHONPATH": path, "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
    script = f"import os, sys\n{SET_UP[engine]}\nimport deep_gemm\nos.system('{site}/gemm')"
    command = "--", sys.executable, "-c", script
    assert "KERNEL compiled" in finish(start(*command[2:], env=env)).stdout
    assert Path("home", folder, "cache/gemm.01ab").is_dir()

    recording = kernelpkg("record", "-o", "recorded", *command, env=env)
    assert "KERNEL compiled" in recording.stdout and "warning:" not in recording.stderr
    report, printed = run("recorded", *command, env=env | new_pod("pod"))
    assert report["warm"] and "KERNEL hit" in printed
    assert Path("pod", folder, "cache/gemm.01ab/.committed").exists()
