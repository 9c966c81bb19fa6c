"""An APP's JIT modules: published as they were built, and built at once where they are missing."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.caches.kit import outcomes, run
from tests.flashinfer.installs import CURRENT, HEADER, copy_of, rewrite, using
from tests.support.program import kernelpkg, report

pytestmark = pytest.mark.slow

APP = "chat", "--registry", "registry"
PROGRAM = "import tiny; print('answers', tiny.answer(), tiny.answer(tiny.gen_bystander_module))"
# Asks for nothing until this many bundles of `flashinfer/tiny` and its bystander are in the cache.
WAITING = """
import glob, os, sys, time
pattern = os.environ["KERNELPKG_CACHE"] + "/bundles/flashinfer~*/*/*/module.so"
deadline = time.monotonic() + 300
while len(glob.glob(pattern)) < {}:
    assert time.monotonic() < deadline
    time.sleep(0.05)
"""
PATIENT = WAITING.format(2) + PROGRAM
COMMAND = "--", sys.executable, "-c", PROGRAM


@pytest.fixture(autouse=True)
def recorded(tmp_path, monkeypatch, farm):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    kernelpkg("record", "--name", "chat", "--publish", "registry", *COMMAND, env=farm)


def test_what_was_built_while_recording_is_served_with_no_compiler(pod, cache):
    index = json.loads(Path("registry/index/flashinfer~tiny.json").read_text())["index"]
    (built,) = cache.glob("bundles/flashinfer~tiny/*/*")
    assert [bundle["digest"] for bundle in index["bundles"]] == [built.name]

    result, printed = run(*APP, *COMMAND, env=pod(KERNELPKG_CACHE="pod"))
    assert result["warm"] and not result["unused"] and "answers 42 7" in printed

    kernelpkg("lock", *APP, "-o", "lock")  # on a machine with no FlashInfer
    baked = report("download-kernels", *APP, "--lock", "lock", env=pod(KERNELPKG_CACHE="image"))
    assert len(baked["modules"]) == 3
    offline = pod(KERNELPKG_CACHE="image", KERNELPKG_ON_MISS="error", KERNELPKG_LOCK="lock")
    assert run("chat", *COMMAND, env=offline)[0]["warm"]


def test_a_patched_pod_builds_ahead_and_pushes_beside_the_release(pod, tmp_path):
    site = copy_of(CURRENT, tmp_path / "patched")
    rewrite(site, HEADER, lambda text: f"{text}\n#define PATCH 100\n")
    env = using(site, tmp_path / "second") | {"KERNELPKG_CACHE": tmp_path / "first pod"}
    result, printed = run(*APP, "--push", "--", sys.executable, "-c", PATIENT, env=env)
    assert "answers 142 7" in printed and result["push"]["version"] == "2" and not result["warm"]
    assert outcomes(result) == [("flashinfer/bystander", "served"), ("flashinfer/tiny", "compiled")]

    for release, answer in ((site, 142), (None, 42)):
        result, printed = run(*APP, *COMMAND, env=pod(release, KERNELPKG_CACHE=f"pod{answer}"))
        assert result["warm"] and f"answers {answer} 7" in printed


def test_a_new_gpu_builds_every_module_before_it_is_asked_for(farm, pod, tmp_path):
    gpu = {"KERNELPKG_ARCH": "10.0"}
    env = farm | gpu | {"KERNELPKG_CACHE": tmp_path / "first pod"}
    result, printed = run(*APP, "--push", "--", sys.executable, "-c", PATIENT, env=env)
    assert [event["reason"] for event in result["modules"]] == ["ahead of its use"] * 2
    assert "answers 42 7" in printed and len([*tmp_path.glob("first pod/**/module.so")]) == 2
    assert run(*APP, *COMMAND, env=pod(KERNELPKG_CACHE="next", **gpu))[0]["warm"]


@pytest.mark.parametrize(("gpu", "built"), [("10.0", "sm_100a"), ("12.0", "sm_120f")])
def test_a_new_gpu_gets_the_arch_that_flashinfer_would_compile(farm, tmp_path, gpu, built):
    ampere = farm | {"KERNELPKG_ARCH": "8.0"}
    kernelpkg("record", "--name", "old", "--publish", "registry", *COMMAND, env=ampere)
    env = farm | {"KERNELPKG_ARCH": gpu, "KERNELPKG_CACHE": tmp_path / "pod"}
    run("old", *APP[1:], "--", sys.executable, "-c", PATIENT, env=env)
    records = tmp_path.glob("pod/bundles/flashinfer~*/*/*/bundle.json")
    assert [json.loads(path.read_text())["target"]["arch"] for path in records] == [built] * 2


def test_another_gpus_fused_moe_or_a_yanked_module_is_not_built_ahead(farm, tmp_path):
    program = "import tiny; tiny.generate('fused_moe_90', '#define BASE 1').build_and_load()"
    record = "record", "--name", "experts", "--publish", "registry"
    kernelpkg(*record, "--", sys.executable, "-c", program, env=farm)
    index = json.loads(Path("registry/index/flashinfer~tiny.json").read_text())["index"]
    (label,) = index["bundles"][0]["versions"]
    kernelpkg("yank", f"flashinfer/tiny=={label}", *APP[1:], "--reason=wrong")
    env = farm | {"KERNELPKG_ARCH": "10.0", "KERNELPKG_CACHE": tmp_path / "pod"}
    said = kernelpkg(
        "run", "experts", *APP, "--", sys.executable, "-c", WAITING.format(1), env=env
    ).stderr
    assert re.findall(r"warning: building (\S+):", said) == ["flashinfer/bystander"]
    assert "starting without flashinfer/fused_moe" in said


def test_a_folder_that_was_recorded_on_another_gpu_is_not_said_to_be_building(farm):
    kernelpkg("record", "-o", "recorded", *COMMAND, env=farm)
    said = kernelpkg("run", "recorded", "--", "true", env=farm | {"KERNELPKG_ARCH": "10.0"}).stderr
    assert "starting without flashinfer/tiny" in said and "building" not in said


def test_a_module_with_no_bundle_is_reported_as_compiled_and_not_as_unused(farm, tmp_path):
    Path("registry/index/flashinfer~tiny.json").unlink()
    said = kernelpkg("run", *APP, *COMMAND, env=farm | {"KERNELPKG_CACHE": tmp_path / "pod"}).stderr
    said = " ".join(said.split())
    assert "warning: building flashinfer/tiny: " in said and "not used" not in said
    assert re.search(r"flashinfer/tiny: compiled [^(]*\([^)]*not published there\)", said)
