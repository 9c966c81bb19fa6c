"""A stand-in for TensorRT-LLM's folders and tuning file, after its repository at 00458fc."""

import os
import sys
from pathlib import Path

import pytest

from tests.caches.kit import install, manifest, new_pod, run
from tests.support.program import kernelpkg

PACKAGE = """
import os
if root := os.environ.get("TRTLLM_CACHE_DIR"):
    os.environ.setdefault("TLLM_AUTOTUNER_CACHE_PATH", f"{root}/autotuner/cache.json")
    os.environ.setdefault("TRTLLM_DG_CACHE_DIR", f"{root}/trtllm_deep_gemm")
    os.environ.setdefault("DG_JIT_CACHE_DIR", f"{root}/deep_gemm")
"""
AUTOTUNER = """
class AutoTuner:
    def _profile_single_kernel(self, runner):
        print("ENGINE tuned")
        return 7
"""
ENGINE = """
import json, os, pathlib, sys, tensorrt_llm.deep_gemm
from tensorrt_llm._torch.autotuner import AutoTuner

def build(variable, default, name, is_saved=True):
    cubin = pathlib.Path(os.environ.get(variable, default), "cache", name).expanduser()
    if not cubin.exists():
        print("ENGINE compiled")
        if is_saved:
            cubin.parent.mkdir(parents=True)
            cubin.write_text("code")

shape, dumps = sys.argv[1], os.environ.get("TRTLLM_DG_JIT_DUMP_CUBIN") == "1"
build("TRTLLM_DG_CACHE_DIR", "~/.tensorrt_llm", f"gemm_{shape}/nvrtc_kernel.cubin", dumps)
build("DG_JIT_CACHE_DIR", "~/.dj", "kernel.gemm.1/kernel.cubin")

file = pathlib.Path(os.environ["TLLM_AUTOTUNER_CACHE_PATH"])
tactics = json.loads(file.read_text()) if file.exists() else {}
if shape not in tactics:
    tactics[shape] = AutoTuner()._profile_single_kernel(object())
file.parent.mkdir(parents=True, exist_ok=True)
file.with_name(".draft").write_text(json.dumps(tactics))  # also when nothing has changed
file.with_name(".draft").rename(file)
"""


def engine(shape=128):
    return "--", sys.executable, "-c", ENGINE, shape


@pytest.fixture
def env():
    Path("site/tensorrt_llm/_torch").mkdir(parents=True)
    Path("site/tensorrt_llm/__init__.py").write_text(PACKAGE)
    Path("site/tensorrt_llm/_torch/autotuner.py").write_text(AUTOTUNER)
    Path("site/tensorrt_llm/deep_gemm.py").touch()
    return install("tensorrt_llm", "1.3.0")


def test_new_kernels_and_tuning_are_kept_for_their_own_release_alone(env):
    report, _ = run(*engine(), env=env)
    assert {w["tool"] for w in report["work"]} == {"trtllm-deepgemm", "deepgemm", "trtllm-autotune"}
    report, printed = run(*engine(), env=env)
    assert report["warm"] and "ENGINE" not in printed
    os.rename("site/tensorrt_llm-1.3.0.dist-info", "site/tensorrt_llm-1.4.0.dist-info")
    report, _ = run(*engine(), env=env)
    assert {w["tool"] for w in report["work"]} == {"trtllm-deepgemm", "trtllm-autotune"}


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["NONE", "TRTLLM_CACHE_DIR", "TLLM_AUTOTUNER_CACHE_PATH"])
def test_a_recording_is_seeded_wherever_the_user_keeps_the_caches(env, variable):
    first = env | {variable: os.path.abspath("first")}
    run(*engine(), env=first)  # a machine that is warm must still give a whole recording
    kernelpkg("record", "-o", "recorded", *engine(), env=first)
    assert len(os.listdir("recorded")) == 3
    requires = manifest("trtllm-autotune")["requires"]
    assert (requires["package:tensorrt-llm"], requires["gpu"]) == ("1.3.0", "NVIDIA H200")

    pod = env | new_pod("pod") | {variable: os.path.abspath("named")}
    report, printed = run("recorded", "--shipped-tuning", *engine(), env=pod)
    assert report["warm"] and "ENGINE" not in printed
    assert Path("named").exists() == (variable != "NONE")
    for is_warm in (False, True):
        assert run("recorded", "--shipped-tuning", *engine(256), env=pod)[0]["warm"] == is_warm


@pytest.mark.slow
def test_recorded_tuning_is_used_only_on_request(env):
    kernelpkg("record", "-o", "recorded", *engine(), env=env)
    report, _ = run("recorded", *engine(), env=env | new_pod("pod"))
    assert [w["tool"] for w in report["work"]] == ["trtllm-autotune"]
