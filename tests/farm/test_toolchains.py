"""Finding, checking, choosing and installing compilers."""

import os
import shutil

import pytest

from build_farm.toolchains.toolchain import Need, Toolchain, choose
from kernelpkg.errors import BuildError
from kernelpkg.model.arch import Cuda, parse_arch, parse_archs
from kernelpkg.model.host import Host
from tests.farm.kit import SLIM, build_one, module, quick_module, real, toolchains
from tests.support.program import kernelpkg, python, report


def listed(origin, **options):
    found = report("toolchain", "list", **options)["toolchains"]
    return next(t for t in found if (t["origin"], t["compiler"]) == (origin, "nvcc"))


def test_cuda_home_is_the_default_if_it_is_whole(toolkit, tmp_path):
    assert listed("CUDA_HOME")["state"] == "the default"
    assert listed("CUDA_HOME", env={"CUDA_HOME": tmp_path})["state"] == "there is no such file"
    toolkit.program("bin/ptxas", "echo 'Cuda compilation tools, release 11.2, V11.2.1'")
    assert "its ptxas is of CUDA 11.2" in listed("CUDA_HOME")["state"]
    assert build_one(quick_module(tmp_path / "m"))["state"] == "built"


def test_headers_of_another_release_rule_a_toolkit_out(toolkit):
    include = toolkit.home / "other"
    (include / "crt").mkdir(parents=True)
    (include / "cuda_runtime_api.h").write_text("#define CUDART_VERSION  11080\n")
    (include / "crt/host_config.h").write_text("#if __GNUC__ > 99\n")
    profile = toolkit.home / "bin/nvcc.profile"
    text = profile.read_text()
    profile.unlink()
    profile.write_text(f'{text}\nINCLUDES = "-I{include}"\n')
    assert "its headers are of CUDA 11.8" in listed("CUDA_HOME")["state"]
    (include / "crt/host_config.h").write_text("#if __GNUC__ > 4\n")
    assert "supports g++ up to 4" in listed("CUDA_HOME")["state"]


def test_every_toolkit_of_one_release_gives_the_same_bundle(scale, tmp_path, new_cache):
    twins = [t for t in toolchains() if t.versions == real().versions]
    if len(twins) < 2:
        pytest.skip("needs one CUDA release installed twice")
    homes = [{"CUDA_HOME": f"{t.environment['CICC_PATH']}/../.."} for t in twins[:2]]
    caches = [new_cache(tmp_path / name) for name in "ab"]
    envs = [home | {"KERNELPKG_CACHE": c} for home, c in zip(homes, caches, strict=True)]
    assert len({build_one(scale, "--arch=9.0", env=env)["digest"] for env in envs}) == 1


def test_with_nothing_on_path_the_background_job_builds_with_nvrtc(scale):
    real("nvrtc")
    script = """
        import sys, kernelpkg
        module = kernelpkg.get(sys.argv[1])
        assert module.wait(120)
        print((module.path / "bundle.json").read_text())
    """
    assert '"built_with":{"nvrtc"' in python(script, scale, env=SLIM).stdout


def test_with_path_unset_the_systems_programs_are_used(tmp_path):
    cell = build_one(quick_module(tmp_path / "m"), env={"PATH": None})
    assert cell["compiler"].startswith("nvcc")


def test_a_library_with_no_host_compiler_names_the_remedy(tmp_path):
    folder = module(tmp_path / "m", kind="library")
    cell = build_one(
        folder, env=SLIM | {"CUDA_HOME": real().environment["CICC_PATH"] + "/../.."}, code=1
    )
    assert "it needs g++" in cell["error"] and "install a g++" in cell["hint"]


def test_nvrtc_takes_nvccs_flags(tmp_path):
    real("nvrtc")
    flags = "-O3 -std c++17 --expt-relaxed-constexpr -Xcompiler -fPIC -Xptxas -v -D VALUE=INT_MAX"
    source = '#include <climits>\nextern "C" __global__ void k(int* out) { *out = VALUE; }'
    folder = module(tmp_path / "m", {"k.cu": source}, flags=flags + " -use_fast_math")
    assert build_one(folder, env=SLIM)["compiler"].startswith("nvrtc")


def described(compiler, version, origin="pip", archs="8.0 9.0"):
    return Toolchain(compiler, "/nvcc", origin, version, archs=frozenset(parse_archs([archs])))


NEW, OLD, RTC = (
    described("nvcc", "13.0.88"),
    described("nvcc", "12.8.93"),
    described("nvrtc", "12.6"),
)
HOME = described("nvcc", "12.4.1", "CUDA_HOME")
HOPPER = parse_arch("9.0")


@pytest.mark.parametrize(
    ("found", "need", "chosen"),
    [
        ([RTC, NEW, OLD], Need(), NEW),
        ([NEW, OLD], Need(cuda=Cuda(12, 8)), OLD),
        ([NEW, OLD, HOME], Need(host=Host(HOPPER, Cuda(12, 8))), HOME),
        ([described("nvcc", "12.9.1"), OLD], Need(host=Host(HOPPER, Cuda(12, 8))), OLD),
        ([NEW, RTC], Need(host=Host(HOPPER, None, "570", Cuda(12, 8))), RTC),
        ([HOME, NEW], Need("library", host=Host(HOPPER, Cuda(13, 0))), NEW),
    ],
)
def test_the_choice(found, need, chosen):
    assert choose(found, need) is chosen


def test_a_toolkit_too_old_for_the_gpu_names_both_and_the_release_needed():
    gpu = parse_arch("10.3")
    with pytest.raises(BuildError) as raised:
        choose([OLD], Need(arch=gpu, host=Host(gpu, Cuda(12, 8))))
    assert "sm_103 needs CUDA 12.9 or newer" in raised.value.message
    assert "nvcc 12.8.93" in raised.value.message
    assert "toolchain install 12.9" in raised.value.hint


def test_a_failed_install_leaves_nothing(cache, tmp_path):
    nowhere = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path, "PIP_CONFIG_FILE": "/dev/null"}
    result = kernelpkg("toolchain", "install", "13.0", env=nowhere, code=1)
    assert "cannot install CUDA 13.0" in result.stderr
    assert not [*(cache / "toolchains").iterdir(), *(cache / "tmp").iterdir()]
    assert "micromamba" in kernelpkg("toolchain", "install", "12.8", env=SLIM, code=1).stderr
    offline = {"KERNELPKG_OFFLINE": "1"}
    assert "OFFLINE" in kernelpkg("toolchain", "install", "13.0", env=offline, code=1).stderr


def test_an_installed_toolkit_is_found_and_not_installed_again(toolkit, cache):
    (cache / "toolchains").mkdir()
    (home := cache / "toolchains" / str(real().cuda)).symlink_to(toolkit.home)
    (toolkit.home / "nvvm").unlink()
    shutil.copytree(toolkit.original / "nvvm", toolkit.home / "nvvm", copy_function=os.symlink)
    env = {"CUDA_HOME": None, "KERNELPKG_OFFLINE": "1"}
    found = report("toolchain", "install", home.name, env=env)["toolchains"]
    assert (found[0]["path"], found[0]["state"]) == (f"{home}/bin/nvcc", "installed")


@pytest.mark.slow
@pytest.mark.parametrize("release", ["12.8", "13.0"])
def test_a_release_is_downloaded_and_builds(release, scale):
    if release == "12.8" and not any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        pytest.skip("needs conda")
    nvcc, nvrtc = report("toolchain", "install", release)["toolchains"]
    assert nvcc["usable"] and nvrtc["usable"]
    env = {"CUDA_HOME": nvcc["path"].removesuffix("/bin/nvcc")}
    assert build_one(scale, "--arch=9.0", env=env)["compiler"] == f"nvcc {nvcc['version']}"


@pytest.mark.parametrize(
    "flags",
    [
        "-DA=1,B=2 -m64 --optimize=3",
        "-Xcompiler -fPIC,-DA=1 -D B=2 --default-stream per-thread",
        "-DA=1 -DB=2 -gencode=arch=compute_80,code=sm_80 "
        "-gencode=arch=compute_90,code=[sm_90,compute_90]",
    ],
)
def test_both_compilers_see_the_same_macros(tmp_path, new_cache, flags):
    real("nvrtc")
    source = 'static_assert(A == 1 && B == 2, "");\nextern "C" __global__ void k(int* out) {}'
    folder = module(tmp_path / "m", {"k.cu": source}, flags=flags)
    slim = SLIM | {"KERNELPKG_CACHE": new_cache(tmp_path / "slim")}
    assert [build_one(folder, env=env)["compiler"].split()[0] for env in (None, slim)] == [
        "nvcc",
        "nvrtc",
    ]
