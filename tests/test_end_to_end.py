"""The main job: build with no GPU, sign, serve over HTTP, download, load and run."""

import pytest

from kernelpkg.host import probe
from tests.support.program import REPO, finish, kernelpkg, start


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_top_k_from_farm_to_host(on_gpu, registry, server, tmp_path):
    arch = probe.visible_gpus()[0].arch if on_gpu else "9.0"
    no_gpu = {"CUDA_VISIBLE_DEVICES": "", "KERNELPKG_ARCH": arch}
    public = kernelpkg("keygen", tmp_path / "key").stdout
    farm = no_gpu | {"KERNELPKG_CACHE": tmp_path / "farm"}
    kernelpkg(
        "build", "topk", "--arch", arch, "--publish", registry, "--key", tmp_path / "key", env=farm
    )

    host = {"KERNELPKG_TRUSTED_KEYS": public, "PATH": ""} | ({} if on_gpu else no_gpu)
    kernelpkg("download-kernels", "topk", env=host)
    result = finish(
        start(REPO / "examples" / "top_k.py", env=host | {"KERNELPKG_ON_MISS": "error"})
    )
    assert ("match torch's" if on_gpu else "nothing was launched") in result.stdout
    assert "fallback" not in result.stderr
