"""What format 1 wrote still opens, whole. If this fails, mend the code: never the samples."""

import shutil

import pytest

import kernelpkg
from kernelpkg.cache.entry import open_entry
from kernelpkg.runtime.tuning_records import Device, TuningRecords
from kernelpkg.settings import load_settings
from tests.support.bundles import snapshot
from tests.support.program import REPO, report
from tests.support.program import kernelpkg as run
from tests.support.server import serving

FROZEN = REPO / "cache" / "v1"


@pytest.fixture
def frozen_layer(monkeypatch):
    monkeypatch.setenv("KERNELPKG_PATH", str(FROZEN / "cache"))
    monkeypatch.setenv("KERNELPKG_ON_MISS", "error")


def test_the_cache_is_whole_and_hits_by_sources_and_by_label(frozen_layer):
    assert [row["state"] for row in report("verify")["bundles"]] == ["whole"] * 4
    scale = kernelpkg.get(FROZEN / "sources" / "scale")
    assert scale.path == kernelpkg.get("scale==1.0.0").path
    (kernel,) = open_entry(scale.path).bundle.kernels.values()
    assert list(map(str, kernel.params)) == ["x: ptr", "y: ptr", "n: i32"]
    assert (kernelpkg.get(FROZEN / "sources" / "table").path / "answer.txt").read_text() == "42\n"
    assert sorted(snapshot(kernelpkg.get("team/cubins==1").path)) == [
        "bundle.json",
        "hopper.cubin",
        "meta.h",
    ]


def test_the_cache_keeps_its_yank_and_its_tuning(frozen_layer):
    assert (
        "was yanked for sm_80: too slow"
        in run("status", "scale==1.0.0", "--arch=8.0", code=1).stderr
    )
    bundle = open_entry(kernelpkg.get("scale==1.0.0").path).bundle
    store = TuningRecords(load_settings(), bundle, Device("NVIDIA H100", "GPU-0"), "job")
    assert {8: {"narrow": 2.5, "wide": 1.5}} in store.own()


def test_the_registry_verifies_and_gives_the_same_cache_and_lock(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELPKG_TRUSTED_KEYS", (FROZEN / "public-key.txt").read_text())
    with serving(FROZEN / "registry") as server:
        monkeypatch.setenv("KERNELPKG_REGISTRY", server.url)
        run("download-kernels", "--lock", FROZEN / "kernelpkg.lock")
        run("download-kernels", "--lock", FROZEN / "kernelpkg.lock", "scale", "--arch=8.0")
    assert snapshot(cache / "bundles") == snapshot(FROZEN / "cache" / "bundles")

    copy = shutil.copytree(FROZEN / "registry", tmp_path / "registry")
    run("keygen", tmp_path / "key")
    env = {"KERNELPKG_TRUSTED_KEYS": None, "KERNELPKG_REGISTRY": copy}
    run("yank", "scale==1.0.0", "--undo", "--registry", copy, "--key", tmp_path / "key", env=env)
    run("lock", FROZEN / "sources", "team/cubins==1", "-o", tmp_path / "lock", env=env)
    changes = report("diff", FROZEN / "kernelpkg.lock", tmp_path / "lock")["changes"]
    assert [change["change"] for change in changes] == ["reused"] * 4
