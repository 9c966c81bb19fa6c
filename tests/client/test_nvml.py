"""The probe's calls of NVML. A GPU cannot be made to fail, so a small library answers for one."""

import os
import subprocess

import pynvml
import pytest

from kernelpkg.errors import HostError
from kernelpkg.host import nvml, probe
from kernelpkg.settings import Settings

# An A100, a GPU that has fallen off the bus, and an H200. A handle needs all of its 64 bits.
SECOND_GPU_LOST = r"""
#include <stdio.h>
#define FIRST ((char *)0x7f0000000000)
const char *nvmlErrorString(int status) { return status == 15 ? "GPU is lost" : "Unknown Error"; }
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetCudaDriverVersion(int *cuda) { *cuda = 12080; return 0; }
int nvmlSystemGetDriverVersion(char *to, unsigned n) { snprintf(to, n, "570.86.10"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, char **gpu) {
  *gpu = FIRST + i;
  return i == 1 ? 15 : 0;
}
int nvmlDeviceGetName(char *gpu, char *to, unsigned n) {
  snprintf(to, n, gpu == FIRST ? "A100" : "H200");
  return 0;
}
int nvmlDeviceGetUUID(char *gpu, char *to, unsigned n) {
  snprintf(to, n, "GPU-%td", gpu - FIRST);
  return 0;
}
int nvmlDeviceGetCudaComputeCapability(char *gpu, int *major, int *minor) {
  *major = gpu == FIRST ? 8 : 9;
  *minor = 0;
  return 0;
}
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """The path at which the probe looks for NVML, on a machine that has the driver's device."""
    exists = os.path.exists
    monkeypatch.setattr(os.path, "exists", lambda path: path == "/dev/nvidiactl" or exists(path))
    monkeypatch.setattr(probe, "_slots", probe._slots.__wrapped__)
    monkeypatch.setattr(probe, "_nvml_failures", [])
    monkeypatch.setattr(nvml, "_LIBRARY", path := str(tmp_path / "libnvidia-ml.so.1"))
    return path


@pytest.fixture
def second_gpu_lost(library):
    command = "gcc", "-shared", "-fPIC", "-xc", "-", "-o", library
    subprocess.run(command, input=SECOND_GPU_LOST, text=True, check=True)


def test_a_lost_gpu_hides_no_other(second_gpu_lost, monkeypatch):
    a100, h200 = "A100 sm_80 570.86.10 12.8", "H200 sm_90 570.86.10 12.8"
    shown = {"0": [a100], "2": [h200], "GPU-2": [h200], "0,1,2": [a100, h200]}
    for visible, expected in shown.items():
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        hosts = probe.find_hosts(Settings())
        assert [f"{h.fact('gpu')} {h.arch} {h.driver} {h.driver_cuda}" for h in hosts] == expected


def test_a_job_that_was_given_the_lost_gpu_is_told(second_gpu_lost, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(HostError, match=r"no GPU was found \(NVML: GPU 1: GPU is lost\)"):
        probe.find_host(Settings())


def test_a_container_without_the_library_is_told(library):
    with pytest.raises(HostError, match=r"no GPU was found \(NVML: .*so\.1: cannot open shared"):
        probe.find_host(Settings())


@pytest.mark.gpu
def test_it_agrees_with_nvidias_binding():
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    with nvml.started() as ours:
        (name, arch, uuid), (driver, cuda) = ours.gpu(0), ours.driver()
        assert ours.count() == pynvml.nvmlDeviceGetCount()
    assert (name, uuid) == (pynvml.nvmlDeviceGetName(gpu), pynvml.nvmlDeviceGetUUID(gpu))
    assert arch.capability == pynvml.nvmlDeviceGetCudaComputeCapability(gpu)
    assert driver == pynvml.nvmlSystemGetDriverVersion()
    assert cuda.major * 1000 + cuda.minor * 10 == pynvml.nvmlSystemGetCudaDriverVersion()
    pynvml.nvmlShutdown()
