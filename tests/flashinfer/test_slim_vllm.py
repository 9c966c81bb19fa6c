"""vLLM in an image with no compiler: real releases in the slow tests, and otherwise a stand-in."""

import sys
from pathlib import Path

import pytest

from tests.caches.kit import GEMM, record, run
from tests.flashinfer.installs import CURRENT
from tests.support.packages import install_vllm

STAND_IN = {
    "__init__": "",
    "envs": """
def compile_factors(): return {}
def __getattr__(name):
    if name != "VLLM_HAS_FLASHINFER_CUBIN":
        raise AttributeError(name)
""",
    "utils/__init__": "import vllm.envs",
    "utils/flashinfer": """
import functools, shutil
import vllm.envs as envs
has_flashinfer_cubin = functools.cache(lambda: bool(envs.VLLM_HAS_FLASHINFER_CUBIN))
has_flashinfer = functools.cache(lambda: has_flashinfer_cubin() or bool(shutil.which("nvcc")))
if has_flashinfer():
    flashinfer_mm_fp4 = "an op that only now can be registered"
""",
    "utils/deep_gemm": "_deep_gemm_nvcc_path = lambda: None",
}
PROGRAM = """
from vllm.utils import deep_gemm, flashinfer as f
print("on:", f.has_flashinfer(), hasattr(f, "flashinfer_mm_fp4"), f.has_flashinfer_cubin())
"""
COMMAND = "--", sys.executable, "-c", PROGRAM
TINY = f"flashinfer/tiny=={CURRENT}"
REAL = [pytest.param(version, marks=pytest.mark.slow) for version in ("0.25.1", "0.35.0")]


@pytest.fixture
def env(version, pod, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if version:
        sites = install_vllm(version)
    else:
        Path("site/vllm/utils").mkdir(parents=True)
        for name, text in STAND_IN.items():
            Path(f"site/vllm/{name}.py").write_text(text)
        sites = [Path("site").absolute()]
    slim = pod(KERNELPKG_FLASHINFER=None, VLLM_NO_USAGE_STATS="1", HOME=tmp_path / "home")
    return slim | {"PYTHONPATH": ":".join(map(str, [*sites, slim["PYTHONPATH"]]))}


@pytest.mark.parametrize("version", [None, *REAL])
def test_flashinfer_stays_on_only_if_all_of_its_recorded_modules_are_served(env, tiny_cached):
    report, printed = run(TINY, *COMMAND, env=env)
    assert "on: True True False" in printed and report["warm"] and len(report["unseen"]) == 1

    report, printed = run(TINY, "flashinfer/lost==1", "--require-warm", *COMMAND, env=env, code=1)
    assert "on: False False False" in printed and [*report["turned_off"]] == ["FlashInfer"]
    assert printed.count("FlashInfer: vLLM turned it off") == 1

    report, printed = run(TINY, *COMMAND, env=env | {"KERNELPKG_FLASHINFER": "0"})
    assert "on: False False False" in printed and not report["warm"]

    report, printed = run(*COMMAND, env=env)
    assert "on: False False False" in printed and report["warm"]


@pytest.mark.parametrize("version", [None, REAL[-1]])
def test_a_start_that_does_without_the_recorded_deepgemm_is_not_warm(env):
    record(GEMM)
    report, printed = run("recorded", *COMMAND, env=env)
    assert not report["warm"] and "nvcc 12.9" in report["turned_off"]["DeepGEMM"]
    assert "warning: DeepGEMM: vLLM turned it off" in printed
