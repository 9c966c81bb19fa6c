"""Commas in folders and passwords, a lost GPU, and pins beside another package's."""

import os
import tomllib
from urllib.parse import unquote

import hypothesis
import pynvml
import pytest
from hypothesis import strategies
from packaging.requirements import Requirement

from kernelpkg.errors import HostError
from kernelpkg.host import probe
from kernelpkg.settings import Settings, load_settings
from tests.support.program import REPO


def settings_of(**variables):
    variables = {f"KERNELPKG_{name.upper()}": str(value) for name, value in variables.items()}
    settings = load_settings({"KERNELPKG_CONFIG": os.devnull, **variables})
    assert load_settings(settings.to_environment()) == settings
    return settings


@pytest.mark.parametrize("name", ["cuda=13,arch=90", "a, b,c", "job@2", "12:00,100%2C"])
def test_a_separator_in_a_folders_name_is_part_of_it(name, tmp_path, monkeypatch):
    (folder := tmp_path / name).mkdir()
    monkeypatch.chdir(folder)
    here, url = f"{folder}/registry", "https://host/kernels"
    assert settings_of(registry=f"{url},./registry,/other").registry == (url, here, "/other")
    assert settings_of(registry=f"/other,{here}, {url}").registry == ("/other", here, url)
    assert settings_of(path=f"layer:{folder}/layer").path == (folder / "layer",) * 2


def test_any_folder_reaches_another_process():
    settings = Settings(registry=("https://host:8443", "/not/there,yet/job@2 ", "/other"))
    assert load_settings(settings.to_environment()) == settings


@hypothesis.given(strategies.text("a1,,/?#@:.~=", min_size=1))
def test_no_part_of_a_password_becomes_a_folder(password):
    url = f"https://user:{password}@host/kernels"
    registries = settings_of(registry=f"/first,{url},/last").registry
    assert list(map(unquote, registries)) == ["/first", url, "/last"]


@pytest.fixture
def second_gpu_lost(monkeypatch):
    """NVML's answers for an A100, a GPU that has fallen off the bus, and an H200."""

    def handle(index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return index

    answers = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.65.06",
        "SystemGetCudaDriverVersion": lambda: 13000,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": handle,
        "DeviceGetName": {0: "A100", 2: "H200"}.get,
        "DeviceGetCudaComputeCapability": {0: (8, 0), 2: (9, 0)}.get,
        "DeviceGetUUID": "GPU-{}".format,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl" or exists(path))
    monkeypatch.setattr(probe, "_slots", probe._slots.__wrapped__)


@pytest.mark.parametrize(
    ("visible", "names"),
    [("0", "A100"), ("2", "H200"), ("GPU-2", "H200"), ("0,1,2", "A100 H200")],
)
def test_a_lost_gpu_hides_no_other(visible, names, second_gpu_lost, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [host.fact("gpu") for host in probe.find_hosts(Settings())] == names.split()


def test_a_job_that_was_given_the_lost_gpu_is_told(second_gpu_lost, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(HostError, match=r"no GPU was found \(NVML: GPU 1: GPU is lost\)"):
        probe.find_host(Settings())


def test_the_nvcc_extra_holds_all_of_the_compilers_parts_to_torchs_toolkit():
    project = tomllib.loads((REPO / "pyproject.toml").read_text())["project"]
    (toolkit,) = map(Requirement, project["optional-dependencies"]["nvcc"])
    assert toolkit.specifier.contains("13.0.2") and {"nvcc", "crt", "nvvm"} <= toolkit.extras
