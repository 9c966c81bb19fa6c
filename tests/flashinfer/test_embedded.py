"""Modules that embed cubins, or include headers that FlashInfer downloads."""

import hashlib
import shutil
import sys
from pathlib import Path

import pytest

from tests.caches.kit import run
from tests.flashinfer.installs import CURRENT, NEW, OLD, copy_of, install, rewrite, using
from tests.support.packages import installed
from tests.support.program import kernelpkg, python
from tests.support.server import serving

pytestmark = pytest.mark.slow

BLACKWELL = {"KERNELPKG_ARCH": "10.0"}
# Its cubin comes from nvcc. It links to the driver, so with no GPU it is obtained and not loaded.
SPARSE = """
from flashinfer.jit.cake_vsa import gen_cake_vsa_module
spec = gen_cake_vsa_module("blk128_compact", "sm_100a")
spec.build()
print("library", spec.get_library_path())
"""
# Its nine cubins come from NVRTC.
ROUTER = """
from flashinfer.jit.fused_moe import gen_alphamoe_fused_router_module
spec = gen_alphamoe_fused_router_module()
spec.build()
print("library", spec.get_library_path())
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(script):
    return "--", sys.executable, "-c", script


def outcomes(report):
    return [module["outcome"] for module in report["modules"]]


def downloading_from(server):
    return {"FLASHINFER_NO_DOWNLOAD": None, "FLASHINFER_CUBINS_REPOSITORY": server.url}


def toolkit():
    return {"CUDA_HOME": Path(pytest.importorskip("nvidia").__path__[0], "cu13")}


def build_on_a_farm(site, tmp_path):
    """Publish the recording from a machine that has no cache and can download nothing."""
    env = using(site, tmp_path / "farm") | {"KERNELPKG_CACHE": tmp_path / "farm"}
    kernelpkg("build", "recorded", "--publish", "registry", env=env)


@pytest.mark.parametrize(
    ("version", "program"),
    [(CURRENT, SPARSE), (NEW, SPARSE), (CURRENT, ROUTER)],
    ids=["nvcc", "nvcc-new", "nvrtc"],
)
def test_flashinfers_own_cubins_reach_a_pod_with_no_compiler(version, program, pod, tmp_path):
    site = install(version)
    env = using(site, tmp_path / "workspace") | BLACKWELL | toolkit()
    recording = kernelpkg("record", "-o", "recorded", *command(program), env=env)
    assert "warning" not in recording.stderr
    cubin, *_ = Path("recorded").glob("flashinfer~*/embedded/*.cubin")
    build_on_a_farm(site, tmp_path)
    kernelpkg("lock", "recorded", "--registry", "registry", "-o", "kernels.lock", env=env)

    slim = pod(site, KERNELPKG_CACHE="pod") | BLACKWELL
    flags = "--lock", "kernels.lock", "--registry", "registry"
    report, printed = run(*flags, *command(program), env=slim)
    assert report["warm"] and outcomes(report) == ["served"]
    library = Path(printed.partition("library ")[2].splitlines()[0])
    assert cubin.read_bytes() in library.read_bytes()

    # With no `run` to replace it, a damaged cubin is neither embedded nor compiled again.
    kept, *_ = (tmp_path / "a pod").glob(".cache/flashinfer/kernelpkg-cubins/*/*.cubin")
    kept.write_bytes(kept.read_bytes()[:100])
    script = f"try: exec({program!r})\nexcept Exception as error: print(error)"
    strict = slim | toolkit() | {"KERNELPKG_ON_MISS": "error"}
    assert "has yet to compile" in python(script, env=strict).stdout


def test_a_patched_kernel_is_not_given_the_kept_cubin(tmp_path):
    site = copy_of(CURRENT, tmp_path / "site")
    sources = site / "flashinfer/data/csrc"
    original = sources.resolve()
    sources.unlink()
    shutil.copytree(original, sources)
    env = using(site, tmp_path / "workspace") | BLACKWELL | toolkit()
    probe = SPARSE.replace("spec.build()", "print(spec.is_aot)")
    assert "False\n" in python(probe, env=env | {"KERNELPKG_FLASHINFER": "1"}).stdout
    assert not list((tmp_path / "workspace").rglob("*.cubin"))

    report, _ = run(*command(SPARSE), env=env)
    assert {(w["tool"], w["covered"]) for w in report["work"]} == {("flashinfer-embedded", True)}
    assert run(*command(SPARSE), env=env)[0]["work"] == []
    kernel = "data/csrc/cake_vsa/cake_vsa_blk128_compact.cu"
    rewrite(site, kernel, lambda text: text + '\nextern "C" __global__ void patched_in() {}\n')
    _, printed = run(*command(SPARSE), env=env)
    assert b"patched_in" in Path(printed.partition("library ")[2].splitlines()[0]).read_bytes()


def test_a_downloaded_cubin_is_embedded_and_another_is_a_miss(farm, pod, tmp_path):
    def embedding(content):
        name = f"{hashlib.sha1(content).hexdigest()}/gemm/kernel.cubin"
        (served := tmp_path / "served" / name).parent.mkdir(parents=True)
        served.write_bytes(content)
        return command(f"""
import tiny
from flashinfer.jit import cubin_loader, env
def download():
    cubin_loader.get_artifact({name!r}, {hashlib.sha256(content).hexdigest()!r})
    return env.FLASHINFER_CUBIN_DIR / {name!r}
print("size", tiny.gen_embedding_module(download).build_and_load().answer())
""")

    first, second = embedding(b"code"), embedding(b"other code")
    with serving(tmp_path / "served") as server:
        env = farm | downloading_from(server)
        kernelpkg("record", "-o", "recorded", *first, env=env)
        build_on_a_farm(install(CURRENT), tmp_path)
        slim = pod(KERNELPKG_CACHE="pod")
        report, printed = run("recorded", "--registry", "registry", *first, env=slim)
        assert report["warm"] and "size 4\n" in printed and server.count("kernel.cubin") == 1
        report, printed = run("recorded", "--registry", "registry", *second, env=env)
        assert outcomes(report) == ["compiled"] and "size 10\n" in printed


def test_a_module_with_nvidias_downloaded_headers_is_built_with_no_download(pod, tmp_path):
    script = """
from flashinfer.jit.gemm import gen_trtllm_gen_gemm_module
spec = gen_trtllm_gen_gemm_module()
spec.build()
print("library", spec.get_library_path())
"""
    site = install(OLD)  # it asks for the GEMM headers that are in this wheel
    wheel = installed("flashinfer-cubin", "--no-deps", "flashinfer-cubin==0.6.13")
    with serving(wheel / "flashinfer_cubin/cubins") as server:
        env = using(site, tmp_path / "workspace") | BLACKWELL | downloading_from(server)
        kernelpkg("record", "-o", "recorded", *command(script), env=env)
    assert server.count("flashinferMetaInfo.h") == 1
    build_on_a_farm(site, tmp_path)
    slim = pod(site, KERNELPKG_CACHE="pod") | BLACKWELL
    report, printed = run("recorded", "--registry", "registry", *command(script), env=slim)
    assert report["warm"] and outcomes(report) == ["served"]
    assert "library pod/" in printed.replace(f"{tmp_path}/", "")
