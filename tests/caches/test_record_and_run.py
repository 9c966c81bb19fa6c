"""`record` and `run` around a small program that keeps files as the real tools do."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from tests.caches.kit import GEMM, OTHER_GEMM, TUNED, install, manifest, new_pod, record, run, tool
from tests.support.bundles import snapshot, write_module
from tests.support.program import kernelpkg

EVERY_CACHE = {
    "vllm": "VLLM_CACHE_ROOT:modelinfos/qwen3.json",
    "vllm-autotune": "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR:abc/autotune_configs.json",
    "sglang-autotune": "SGLANG_CACHE_DIR:flashinfer/autotune/abc/rank_0.json",
    "inductor": "TORCHINDUCTOR_CACHE_DIR:fxgraph/ab/fabc/graph",
    "inductor-cpu": "TORCHINDUCTOR_CACHE_DIR:ab/cabc.main.so",
    "tilelang": "TILELANG_CACHE_DIR:0.1.12-x86_64/kernels/abc/executable.so",
    "cuda-driver": "CUDA_CACHE_PATH:a/b/c0de",
    "flashinfer-cubin": "FLASHINFER_CUBIN_DIR:abc/fmha/k.cubin",
    "triton": "TRITON_CACHE_DIR:KEY/add.cubin",
    "triton-autotune": "TRITON_CACHE_DIR:KEY2/add.autotune.json",
    "deepgemm": GEMM,
    "trtllm-deepgemm": "TRTLLM_DG_CACHE_DIR:cache/gemm_1_2/nvcc_kernel.cubin",
    "trtllm-autotune": "KERNELPKG_TRTLLM_TUNING:cache.json",
    "quack": "QUACK_CACHE_DIR:abc/softmax.o",
    "quack-autotune": "QUACK_CACHE_DIR:KEY/gemm.autotune.json",
    "flash-attention-cute": "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR:abc/fwd/k.o",
    "sglang-cute": "SGLANG_CUTE_AOT_CACHE_DIR:abc/k.o",
    "flashinfer-embedded": "KERNELPKG_FLASHINFER_CUBINS:abc/k.cubin",
    "cute-dsl": "CUTE_DSL_CACHE_DIR:cute_dsl_1.mlir",
    "flashinfer-cute-dsl": (
        "FLASHINFER_WORKSPACE_BASE:.cache/flashinfer/0.7.2/90a/cached_ops/norm_sm90a_cute_dsl/k.o"
    ),
    "flashinfer-autotune": TUNED,
    "flashinfer-calibration": "FLASHINFER_AUTOTUNE_DIR:sparse_mla.json",
    "kernelpkg-tuning": "KERNELPKG_TUNING_FOLDER:topk/a/b/c/d.json",
}


def test_every_cache_is_recorded_published_locked_and_served_on_another_machine(tmp_path, cache):
    record(*EVERY_CACHE.values())
    assert sorted(os.listdir("recorded")) == sorted(f"caches~{name}" for name in EVERY_CACHE)
    assert not list(Path("recorded").rglob("*.lock"))
    kernelpkg("build", "recorded", "--publish", "registry")
    kernelpkg("lock", "recorded", "--registry", "registry", "-o", "kernels.lock")
    for folder in ("recorded", cache, "home"):
        shutil.rmtree(folder)

    flags = "--lock", "kernels.lock", "--registry", "registry", "--shipped-tuning"
    report, printed = run(*flags, "--require-warm", *tool(*EVERY_CACHE.values()))
    assert printed.count("recorded\n") == len(EVERY_CACHE)
    assert report["warm"]
    assert {c["name"]: c["seeded"] for c in report["caches"]} == dict.fromkeys(EVERY_CACHE, 1)
    assert not list(Path("tmpdir").glob("kernelpkg-*"))


def test_the_report_tells_served_from_compiled_and_can_fail_ci(cache):
    record(GEMM, "DG_JIT_CACHE_DIR:cache/kernel.unused/kernel.cubin")
    result = kernelpkg("run", "recorded", *tool(GEMM, OTHER_GEMM))
    assert result.stdout == "recorded\nmade now\n"
    assert "not warm: deepgemm" in result.stderr
    report, _ = run("recorded", "--require-warm", *tool(GEMM, OTHER_GEMM), env=new_pod("b"), code=1)
    (usage,) = report["caches"]
    assert (usage["seeded"], usage["added"]) == (2, ["cache/kernel.gemm.2"])
    assert usage["served"] in (1, None)  # None on a noatime mount
    assert not report["ok"] and not report["warm"]


def test_a_command_that_writes_over_its_cache_leaves_the_bundle_whole(cache):
    record(GEMM)
    kernelpkg("prewarm", "recorded")
    before = snapshot(cache / "bundles")
    spoil = 'echo x >> "$DG_JIT_CACHE_DIR"/cache/kernel.gemm.1/kernel.cubin'
    assert not run("recorded", "--", "sh", "-c", spoil)[0]["warm"]
    assert snapshot(cache / "bundles") == before


def test_a_users_folder_is_used_and_only_added_to():
    (own := Path("own/cache/kernel.gemm.1")).mkdir(parents=True)
    (own / "kernel.cubin").write_text("the user's")
    env = {"DG_JIT_CACHE_DIR": "own"}
    record(GEMM, "DG_JIT_CACHE_DIR:cache/kernel.gemm.1/kernel.cu", OTHER_GEMM, env=env)
    assert list(snapshot(Path("own"))) == ["cache/kernel.gemm.1/kernel.cubin"]
    result = kernelpkg("run", "recorded", "--require-warm", *tool(GEMM, OTHER_GEMM), env=env)
    assert result.stdout == "the user's\nrecorded\n"
    assert sorted(snapshot(Path("own"))) == [GEMM[17:], OTHER_GEMM[17:]]


def test_a_command_that_chooses_its_own_folder_is_followed():
    record("DG_JIT_CACHE_DIR=first", GEMM)
    report, printed = run("recorded", *tool("DG_JIT_CACHE_DIR=second", GEMM, OTHER_GEMM))
    assert "recorded\nmade now\n" in printed
    assert report["caches"][0]["added"] == ["cache/kernel.gemm.2"]
    assert report["caches"][0]["moved_to"] == [os.path.abspath("second")]
    by_a_shell = "--", "env", "DG_JIT_CACHE_DIR=third", *tool(GEMM)[1:]
    assert run("recorded", *by_a_shell)[0]["warm"]
    assert "lacks what was in" in record("DG_JIT_CACHE_DIR=second", GEMM).stderr


def test_another_library_version_is_a_cold_start_or_an_error():
    record(GEMM, env=install("deep_gemm", "2.1"))
    assert manifest("deepgemm")["requires"]["package:deep-gemm"] == "2.1"
    shutil.rmtree("site")
    env = install("deep_gemm", "2.2")
    reason = "needs package:deep-gemm 2.1, and this host has 2.2"
    report, printed = run("recorded", *tool(GEMM), env=env)
    assert report["unused"] == {"caches/deepgemm": reason}
    assert "made now" in printed and reason in printed
    refused = kernelpkg(
        "run", "recorded", *tool(GEMM), env=env | {"KERNELPKG_ON_MISS": "error"}, code=1
    )
    assert reason in refused.stderr and not refused.stdout


def test_a_gpu_that_could_run_the_binaries_but_would_not_look_for_them_is_a_mismatch():
    record(GEMM, env={"KERNELPKG_ARCH": "8.0"})
    report, _ = run("recorded", "--arch", "8.6", "--", "true")
    assert report["unused"] == {"caches/deepgemm": "needs capability 8.0, and this host has 8.6"}


def test_tuning_is_bound_to_the_gpu_model_and_the_tuned_sources():
    env = install("flashinfer_python", "0.7.2")
    (package := Path("site/flashinfer")).mkdir()
    (package / "__init__.py").touch()
    (package / "gemm.cuh").write_text("one")
    record(TUNED, env=env)
    arguments = "recorded", "--shipped-tuning", "--", "true"
    (reason,) = run(*arguments, env=env | {"KERNELPKG_GPU": "NVIDIA H100"})[0]["unused"].values()
    assert reason == "needs gpu NVIDIA H200, and this host has NVIDIA H100"
    (package / "gemm.cuh").write_text("two")
    (reason,) = run(*arguments, env=env)[0]["unused"].values()
    assert reason.startswith("needs sources:flashinfer")
    unknown = record(TUNED, env={"KERNELPKG_GPU": None}, code=1)
    assert "KERNELPKG_GPU" in unknown.stderr


def test_shipped_tuning_is_a_choice_and_local_results_outrank_it():
    record(TUNED)
    assert kernelpkg("run", "recorded", "--shipped-tuning", *tool(TUNED)).stdout == "recorded\n"
    report, printed = run("recorded", *tool(TUNED), env={"CONTENT": "local"})
    assert "local\n" in printed and not report["warm"]
    assert "--shipped-tuning" in report["unused"]["caches/flashinfer-autotune"]
    again = kernelpkg("run", "recorded", "--shipped-tuning", "--require-warm", *tool(TUNED))
    assert again.stdout == "local\n"


def test_the_built_in_ops_results_travel_in_a_recording():
    script = """
        import sys
        from kernelpkg.model.bundle import seal
        from kernelpkg.model.host import Target
        from kernelpkg.runtime.tuning import tune_with
        from kernelpkg.runtime.tuning_records import Device, TuningRecords
        from kernelpkg.settings import load_settings

        bundle = seal("op", {"kind": "cubin"}, Target(), {})
        store = TuningRecords(load_settings(), bundle, Device("H200", sys.argv[1]), "key")
        tune_with(store, {1: ["only"]}, lambda *_: {"only": 1.0})
    """
    on = "--", sys.executable, "-c", textwrap.dedent(script)
    assert [run(*on, "first GPU")[0]["warm"] for _ in range(2)] == [False, True]
    kernelpkg("record", "-o", "recorded", *on, "first GPU")  # a hit is recorded too
    elsewhere = {"KERNELPKG_CACHE": "elsewhere"}
    assert run("recorded", "--shipped-tuning", *on, "second GPU", env=elsewhere)[0]["warm"]
    assert not run("recorded", *on, "second GPU", env=elsewhere)[0]["warm"]


def test_a_module_that_the_command_had_to_build_is_not_warm():
    write_module("data")
    command = "--", sys.executable, "-c", "import kernelpkg; kernelpkg.get('data').wait()"
    assert [event["name"] for event in run(*command)[0]["modules"]] == ["data"]
    assert run(*command)[0]["warm"]
    elsewhere = run("--", "env", "KERNELPKG_CACHE=another", *command[1:])[0]
    assert (elsewhere["warm"], elsewhere["modules"][0]["outcome"]) == (False, "missed")


def test_recording_again_replaces_a_recording_and_nothing_else():
    record(GEMM)
    first = manifest("deepgemm")["version"]
    record(OTHER_GEMM)
    assert manifest("deepgemm")["version"] != first
    before = snapshot(Path("recorded"))
    assert list(before) == [
        "caches~deepgemm/module.toml",
        f"caches~deepgemm/files/{OTHER_GEMM[17:]}",
    ]
    failing = 'touch "$DG_JIT_CACHE_DIR"/half; exit 3'
    kernelpkg("record", "-o", "recorded", "--", "sh", "-c", failing, code=3)
    assert snapshot(Path("recorded")) == before
    Path("recorded/caches~deepgemm/module.toml").write_text("# mine")
    assert "is in the way" in record(GEMM, code=1).stderr


@pytest.mark.parametrize("prefix", ["", "flashinfer_cubin/cubins/"])
def test_prebuilt_cubins_are_served_in_a_folder_that_can_be_written(prefix, cache):
    artifact = "a" * 40 + "/fmha"
    names = f"{artifact}/checksums.txt", f"{artifact}/include/meta.h", f"{artifact}/k.cubin"
    write_module("wheel", "nvidia", files={prefix + name: b"prebuilt" for name in names})
    script = f"""cd "$FLASHINFER_CUBIN_DIR" && cat {" ".join(names)}
        echo " $FLASHINFER_NO_DOWNLOAD"
        mkdir flashinfer && ln -s "$PWD/{artifact}/include" flashinfer/export && touch link.lock
        echo edited >> {names[2]}"""
    result = kernelpkg("run", "wheel", "--", "sh", "-ec", script, env={"KERNELPKG_OFFLINE": 1})
    assert "flashinfer-cubin: 3 seeded, 1 fetched" in result.stderr
    assert result.stdout == "prebuilt" * 3 + " 1\n"
    kernelpkg("verify")


@pytest.mark.parametrize("edit", ['patches = ["my.patch"]\n{}', '{}\npatches = ["my.patch"]'])
def test_a_recording_that_has_been_given_patches_is_not_replaced(edit):
    record(GEMM)
    path = Path("recorded/caches~deepgemm/module.toml")
    path.write_text(edit.format(path.read_text()))
    before = snapshot(Path("recorded"))
    assert "is in the way" in record(GEMM, code=1).stderr
    assert snapshot(Path("recorded")) == before


@pytest.mark.parametrize("name", ["team/llama-cache", "team/vllm"])
def test_a_module_that_seeds_nothing_is_named(name):
    write_module("mine", name, files={"KEY/add.json": b"{}"})
    assert list(run("mine", "--", "true")[0]["unused"]) == [name]
    assert f"{name}: not used" in kernelpkg("run", "mine", "--", "true").stderr


def test_a_recording_that_is_made_under_run_is_whole():
    record(GEMM)
    inner = sys.executable, "-m", "kernelpkg", "record", "-o", "again", *tool(GEMM)
    assert kernelpkg("run", "recorded", "--", *inner).stdout == "made now\n"
    assert Path("again/caches~deepgemm/files", GEMM.partition(":")[2]).exists()
