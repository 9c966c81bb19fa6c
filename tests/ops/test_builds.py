"""The built-in modules build, with the signatures that their manifests declare."""

import pytest

from tests.support.program import kernelpkg

MODULES = ["topk", "sparse_metadata", "moe"]


@pytest.mark.parametrize(
    "arch",
    [
        "8.0",  # takes the other side of every test of __CUDA_ARCH__
        "12.0",
        *(pytest.param(arch, marks=pytest.mark.slow) for arch in ("8.9", "9.0", "10.0", "12.1")),
    ],
)
def test_every_module_builds(arch):
    kernelpkg("build", *MODULES, "--arch", arch)
    kernelpkg("status", *MODULES, env={"KERNELPKG_ARCH": arch})
