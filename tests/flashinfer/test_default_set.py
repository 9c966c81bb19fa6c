"""`flashinfer/default`"""

import json
import sys

import pytest

from tests.flashinfer.installs import CURRENT, VERSIONS, copy_of, install, rewrite, using
from tests.support.program import kernelpkg, python, report

DEFAULT = "flashinfer/default"
# In place of FlashInfer's hundreds of modules, which take days to build.
SMALL_SET = """
import tiny
from flashinfer import jit

def gen_downloading_module():
    jit.core.logger.info("one of hundreds")
    raise RuntimeError("no network")

def gen_all_modules(*_):
    hopper = [tiny.gen_tiny_module()] if detect_sm_capabilities()["sm90"] else []
    if (8, "6") in CompilationContext().TARGET_CUDA_ARCHS:
        flags = ["-gencode=arch=compute_80,code=sm_80"]
        return [tiny.generate("older", "#define BASE 1", extra_cuda_cflags=flags)]
    return [*hopper, gen_downloading_module(), tiny.gen_bystander_module()]
"""


def test_it_is_not_one_module():
    refused = kernelpkg("download-kernels", f"{DEFAULT}=={CURRENT}", code=None)
    assert refused.returncode and "is a set, which has no published version" in refused.stderr
    script = f"""
        import kernelpkg
        try:
            kernelpkg.get({DEFAULT!r})
        except kernelpkg.KernelpkgError as error:
            print(error)
    """
    assert "stands for many modules" in python(script).stdout


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS)
def test_it_has_flashinfers_own_modules_for_each_target(version, tmp_path):
    env = using(install(version), tmp_path)
    cells = report("build", DEFAULT, "--arch", "8.0,9.0", "--dry-run", env=env)["cells"]
    assert len({cell["state"] for cell in cells}) == 1
    ampere, hopper = (
        {cell["name"] for cell in cells if arch in json.dumps(cell["target"])}
        for arch in ("sm_80", "sm_90")
    )
    assert len(ampere) > 150 and len(hopper) > 600
    assert {"flashinfer/topk", "flashinfer/sampling"} < ampere & hopper
    assert "flashinfer/fused_moe" in hopper - ampere


@pytest.mark.slow
def test_it_is_built_locked_downloaded_and_served(tmp_path, registry, pod):
    site, lock = copy_of(CURRENT, tmp_path / "site"), tmp_path / "kernelpkg.lock"
    rewrite(site, "aot.py", lambda text: text + SMALL_SET)
    farm, both = using(site, tmp_path / "workspace"), ("--arch", "8.0,9.0")
    built = kernelpkg("build", DEFAULT, *both, "--arch=8.6", "--publish", registry, env=farm)
    assert "leaves out gen_downloading_module: RuntimeError: no network" in built.stderr
    assert "one of hundreds" not in built.stderr

    def locked(*flags):
        pins = report("lock", DEFAULT, *flags, "--registry", registry, "-o", lock, env=farm)
        return sorted(pin["name"].removeprefix("flashinfer/") for pin in pins["bundles"])

    assert locked() == ["bystander", "tiny"]
    assert locked("--arch=8.6") == ["older"]  # its bundle's arch has another set
    assert locked(*both) == ["bystander", "bystander", "tiny"]

    env = pod(site, KERNELPKG_CACHE=tmp_path / "pod", KERNELPKG_REGISTRY=registry)

    def origins(*arguments):
        return [(m["name"], m["origin"]) for m in report(*arguments, env=env)["modules"]]

    tiny, bystander = "flashinfer/tiny", "flashinfer/bystander"
    assert origins("download-kernels", DEFAULT, "--arch", "8.0") == [(bystander, "registry")]
    assert f"kernelpkg prewarm {DEFAULT}`" in kernelpkg("status", DEFAULT, env=env, code=1).stderr
    assert origins("prewarm", DEFAULT, "--lock", lock) == [
        (tiny, "registry"),
        (bystander, "registry"),
    ]
    strict = env | {"KERNELPKG_ON_MISS": "error"}
    assert python("import tiny; print(tiny.answer())", env=strict).stdout == "42\n"
    kernelpkg("run", DEFAULT, "--require-warm", "--", sys.executable, "-c", "", env=strict)
