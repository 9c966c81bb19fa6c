import os

import pytest

from tests.flashinfer.installs import CURRENT, install, using
from tests.support.program import kernelpkg


@pytest.fixture(autouse=True)
def _no_flashinfer_settings(monkeypatch):
    for name in list(os.environ):
        if name.startswith("FLASHINFER_"):
            monkeypatch.delenv(name)


@pytest.fixture
def farm(tmp_path):
    """The variables of a machine with FlashInfer and a compiler."""
    return using(install(CURRENT), tmp_path / "workspace")


@pytest.fixture
def pod(tmp_path):
    """Gives the variables of a machine with the hook on, its own workspace and no compiler."""

    def variables(site=None, **more):
        nothing = tmp_path / "nothing"
        hidden = {"PATH": nothing, "CUDA_HOME": nothing, "KERNELPKG_FLASHINFER": "1"}
        return using(site or install(CURRENT), tmp_path / "a pod") | hidden | more

    return variables


@pytest.fixture(scope="session")
def tiny_registry(tmp_path_factory):
    """Both tiny modules, built for 9.0a with the current FlashInfer. Do not change it."""
    folder = tmp_path_factory.mktemp("tiny")
    clean = {name: None for name in os.environ if name.startswith(("KERNELPKG_", "FLASHINFER_"))}
    own = {"KERNELPKG_CACHE": folder / "cache", "KERNELPKG_CONFIG": os.devnull}
    kernelpkg(
        *("build", "flashinfer/tiny.gen_tiny_module", "flashinfer/tiny:gen_bystander_module"),
        *("--arch", "9.0a", "--publish", folder / "registry"),
        env=clean | own | using(install(CURRENT), folder / "workspace"),
    )
    return folder / "registry"


@pytest.fixture
def tiny_cached(tiny_registry):
    """Puts both tiny modules in the test's cache."""
    labels = (f"flashinfer/{name}=={CURRENT}" for name in ("tiny", "bystander"))
    kernelpkg("download-kernels", *labels, "--registry", tiny_registry)
