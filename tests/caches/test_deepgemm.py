"""DeepGEMM: the installed one on a GPU, and a stand-in for the cache of sgl-deep-gemm 0.2.5."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.caches.kit import install, manifest, new_pod, run
from tests.support.program import finish, kernelpkg, start

PROGRAM = """
import os, pathlib
folders = os.environ.get("DG_JIT_CACHE_DIR", os.path.expanduser("~/.dj")).split(":")
markers = [pathlib.Path(folder, "cache/gemm.01ab/.committed") for folder in folders]
marker = next(filter(pathlib.Path.exists, markers), markers[0])
print("hit" if marker.exists() else "compiled")
if not marker.exists():
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.with_name("kernel.cubin").write_text("code")
marker.touch()
"""
COMMAND = "--", sys.executable, "-c", PROGRAM


@pytest.fixture
def env():
    Path("site/deep_gemm/include/deep_jit").mkdir(parents=True)
    Path("site/deep_gemm/__init__.py").touch()
    return install("sgl_deep_gemm", "0.2.5")


@pytest.mark.parametrize("folders", [None, "mine:shared"])
def test_an_entry_keeps_its_marker_and_a_hit_that_touches_it_is_warm(env, folders):
    kernelpkg("record", "-o", "recorded", *COMMAND, env=env)
    assert manifest("deepgemm")["requires"]["package:sgl-deep-gemm"] == "0.2.5"
    pod = env | new_pod("pod") | {"DG_JIT_CACHE_DIR": folders}
    for _ in range(2):
        report, printed = run("recorded", *COMMAND, env=pod)
        assert "hit\n" in printed and report["warm"] and report["caches"][0]["seeded"] == 1
    assert not any(":" in name for name in os.listdir())


def test_its_own_folder_is_still_a_hit(env):
    assert finish(start(*COMMAND[2:], env=env)).stdout == "compiled\n"
    assert kernelpkg("run", "--require-warm", *COMMAND, env=env).stdout == "hit\n"


@pytest.mark.slow
def test_a_miss_names_the_nvcc_that_differs(env):
    def script(kernel):
        return "--", sys.executable, "-c", f"import deep_gemm{PROGRAM.replace('01ab', kernel)}"

    nvcc = Path(*pytest.importorskip("nvidia").__path__, "cu13/bin/nvcc")
    kernelpkg("record", "-o", "recorded", *script("01ab"), env=env | {"DG_JIT_NVCC_COMPILER": nvcc})
    report, _ = run("recorded", *script("02cd"), env=env | {"DG_JIT_NVCC_COMPILER": "/nowhere"})
    (difference,) = report["caches"][0]["differences"]
    assert difference.startswith("DeepGEMM's nvcc is missing, and was 13.")


PRODUCT = """
import deep_gemm, torch
torch.manual_seed(0)
a, b = (torch.randn(rows, 512, device="cuda").to(torch.float8_e4m3fn) for rows in (128, 256))
product = torch.empty(128, 256, device="cuda", dtype=torch.bfloat16)
scales = torch.ones(128, 4, device="cuda"), torch.ones(2, 4, device="cuda")
deep_gemm.fp8_gemm_nt((a, scales[0]), (b, scales[1]), product)
torch.testing.assert_close(product.float(), a.float() @ b.float().T, rtol=0.02, atol=0.2)
print("the product is right")
"""


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("deep_gemm"), reason="needs DeepGEMM")
def test_a_real_product_is_recorded_and_then_computed_with_no_compile():
    command = "--", sys.executable, "-c", PRODUCT
    assert "the product is right" in kernelpkg("record", "-o", "recorded", *command).stdout
    kernelpkg("build", "recorded", "--publish", "registry")
    report, printed = run("recorded", "--registry", "registry", *command, env=new_pod("pod"))
    assert report["warm"] and "the product is right" in printed
    (usage,) = (usage for usage in report["caches"] if usage["name"] == "deepgemm")
    assert usage["seeded"] and not usage["added"]
    assert not run(*command, env=new_pod("cold"))[0]["warm"]
