"""FlashInfer's real kernels, from bundles that were built with no GPU.

The build needs cuRAND's and cuBLAS's headers, and top-k compiles for a quarter of an hour. To skip
it, set TEST_FLASHINFER_REGISTRY to a registry that was made as `registry` below makes one.
"""

import os
import sys

import pytest

from kernelpkg.host import probe
from tests.flashinfer.installs import APP, CURRENT, install, using
from tests.support.program import finish, kernelpkg, python, start

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    if made := os.environ.get("TEST_FLASHINFER_REGISTRY"):
        return made
    folder = tmp_path_factory.mktemp("farm")
    arch = probe.visible_gpus()[0].arch
    farm = using(install(CURRENT), folder / "workspace") | {
        "CUDA_VISIBLE_DEVICES": "",
        "KERNELPKG_ARCH": arch,
        "KERNELPKG_CACHE": folder / "cache",
    }
    kernelpkg(
        "record", "-o", folder / "recorded", "--", sys.executable, APP / "workload.py", env=farm
    )
    modules = ("flashinfer/topk", "flashinfer/moe_routing", folder / "recorded")
    build = ("build", *modules, "--arch", arch, "--publish", folder / "registry")
    finish(start("-m", "kernelpkg", *build, env=farm), timeout=3600)
    return folder / "registry"


def test_top_k_routing_and_attention_are_right_with_no_compiler(registry, pod):
    served = kernelpkg(
        *("run", "--", sys.executable, APP / "workload.py"),
        env=pod(KERNELPKG_FLASHINFER=None, KERNELPKG_REGISTRY=registry),
    )
    assert served.stdout.split() == ["top_k", "moe_routing", "attention"]


def test_a_switch_moves_to_flashinfer_with_the_hook_off(registry, pod):
    script = """
        import kernelpkg, torch
        module = kernelpkg.get("flashinfer/topk")
        assert module.state == "pending"

        import flashinfer
        fast = lambda x, k: flashinfer.top_k(x, k, sorted=True)
        top_k = kernelpkg.switch(module, fast=fast, fallback=torch.topk)
        logits = torch.randn(4, 50_000, device="cuda")
        expected = torch.topk(logits, 8).values
        assert module.wait(60) and torch.equal(top_k(logits, 8)[0], expected) and top_k.is_fast
    """
    python(script, env=pod(KERNELPKG_FLASHINFER=None, KERNELPKG_REGISTRY=registry))
