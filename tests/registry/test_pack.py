import subprocess

import pytest

import kernelpkg
from build_farm.toolchains.find import find_toolchains
from kernelpkg.cache.layers import Cache
from kernelpkg.settings import load_settings
from tests.support.bundles import snapshot
from tests.support.program import kernelpkg as run
from tests.support.program import report

# No file is named for the arch that it is really for.
CUBINS = {"gemm/sm90.cubin": "sm_100f", "gemm/x.cubin": "sm_103a", "fmha/sm100.bin": "sm_90a"}
PACK = ("--name", "cubins", "--version", "1")


@pytest.fixture
def folder(tmp_path):
    nvcc = next(t for t in find_toolchains(Cache(load_settings())) if t.compiler == "nvcc")
    (tmp_path / "k.cu").write_text("__global__ void k() {}")
    for name, arch in CUBINS.items():
        (path := tmp_path / "cubins" / name).parent.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            [nvcc.path, "-cubin", f"-arch={arch}", "-o", path, tmp_path / "k.cu"], check=True
        )
    (tmp_path / "cubins" / "gemm" / "meta.h").write_text("// for every host")
    return tmp_path / "cubins"


def test_a_host_gets_one_folder_with_just_what_it_can_run(
    folder, registry, server, key, monkeypatch
):
    parts = report("pack", folder, *PACK, "--publish", registry, "--key", key)["parts"]
    assert [part["arch"] for part in parts] == ["any", "sm_100f", "sm_103a", "sm_90a"]

    for arch, expected in {
        "8.0": [],
        "9.0": ["fmha/sm100.bin"],
        "10.0": ["gemm/sm90.cubin"],
        "10.3": ["gemm/sm90.cubin", "gemm/x.cubin"],
    }.items():
        monkeypatch.setenv("KERNELPKG_ARCH", arch)
        server.requests.clear()
        run("download-kernels", "cubins==1")
        assert server.count("blobs/") == 2 + len(expected)
        got = snapshot(kernelpkg.get("cubins==1").path)
        del got["bundle.json"]
        assert got == {name: (folder / name).read_bytes() for name in ("gemm/meta.h", *expected)}
    run("verify")


def test_pack_into_the_cache_and_bad_input(folder):
    run("pack", folder, *PACK)
    assert kernelpkg.get("cubins==1").ready

    (folder / "cut.cubin").write_bytes(b"version https://git-lfs")
    assert f"{folder}/cut.cubin is not a cubin" in run("pack", folder, *PACK, code=1).stderr
    assert "is not a folder" in run("pack", folder / "none", *PACK, code=1).stderr
