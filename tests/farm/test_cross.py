"""Libraries for another CPU or an older glibc, built by real toolchains and loaded under qemu."""

import json
import os
import shutil
import subprocess

import pytest

from kernelpkg.host import facts
from kernelpkg.model import elf
from tests.farm.kit import build, build_one, bundle_of, module, quick_module, real, write
from tests.farm.test_requirements import installed, library, shared
from tests.flashinfer import installs
from tests.support import packages
from tests.support.program import REPO, environment, kernelpkg, python, report

pytest.importorskip("tvm_ffi")
pytestmark = pytest.mark.skipif(os.uname().machine != "x86_64", reason="builds on x86 for Arm")

ARM = "--cpu", "aarch64"
OLD = "--glibc", "2.28"
CONDA = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
PROBE = {
    "probe.cc": """
        #include <tvm/ffi/function.h>
        #include <filesystem>
        #include <iostream>
        #include <thread>
        int launch();
        std::string describe(int64_t n) {
          if (n < 0) TVM_FFI_THROW(ValueError) << "cannot take " << n;
          std::ostringstream text;
          std::thread([&] { text << std::filesystem::path("a/b").filename() << n / 4.0; }).join();
          text << (char(-1) < 0 ? " signed" : " unsigned") << (launch() ? " no GPU" : "");
          return text.str();
        }
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(describe, describe);""",
    "launch.cu": """
        __device__ int twice(int);
        __global__ void k(int* out) { *out = twice(*out); }
        int launch() { k<<<1, 1>>>(nullptr); return cudaGetLastError(); }""",
    "twice.cu": "__device__ int twice(int x) { return 2 * x; }",
}
LOAD = """
import os, sys, kernelpkg
print(os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"))
try:
    probe = kernelpkg.get(sys.argv[1]).load()
    print(probe.describe(2))
    probe.describe(-1)
except (kernelpkg.KernelpkgError, ValueError) as error:
    print(error)
"""


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """A cache with the toolchains for both CPUs, which are downloaded once."""
    if not CONDA:
        pytest.skip("needs conda")
    env = {"KERNELPKG_CACHE": (folder := tmp_path_factory.mktemp("tool chains"))}
    for flags in ((*ARM, *OLD), OLD):
        kernelpkg("toolchain", "install", real().cuda, *flags, env=env)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def farm(layer, monkeypatch):
    monkeypatch.setenv("KERNELPKG_PATH", str(layer))


@pytest.fixture(scope="module")
def arm_python(layer):
    """A function that runs a script in an Arm Python, on glibc 2.28, with no compiler."""
    if not (qemu := shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")):
        pytest.skip("needs qemu-user")
    create = CONDA, "create", "-qyp", layer / "python", "--override-channels", "-c", "conda-forge"
    env = environment({"CONDA_SUBDIR": "linux-aarch64", "CONDA_OVERRIDE_GLIBC": "2.28"})
    subprocess.run([*create, "python=3.11", "libstdcxx"], env=env, check=True)
    ffi = facts.lookup("tvm-ffi")
    wheels = packages.installed(
        f"aarch64/{ffi}",
        *("--platform=manylinux_2_28_aarch64", "--python-version=3.11", "--only-binary=:all:"),
        *(f"apache-tvm-ffi=={ffi}", "packaging", "webencodings"),
    )
    (sysroot,) = layer.glob("toolchains/aarch64/gxx-*/aarch64-*/sysroot")
    (cuda,) = layer.glob("toolchains/aarch64/cuda-*")

    def run(script, *arguments):
        env = {"PYTHONPATH": f"{REPO}:{wheels}:{cuda}", "KERNELPKG_ON_MISS": "error", "PATH": ""}
        command = qemu, "-L", sysroot, layer / "python/bin/python3.11", "-c", script, *arguments
        return subprocess.check_output(command, env=environment(env), text=True).splitlines()

    return run


def probe(folder):
    flags = {"flags": ["-rdc=true"], "cxx_flags": ["-std=c++17", "-O2"]}
    return module(folder, PROBE, name="probe", kind="library", sources=list(PROBE), **flags)


def image_of(cell):
    with open(f"{cell['path']}/module.so", "rb") as file:
        return elf.read_library(file.read())


@pytest.mark.slow
def test_each_cpu_downloads_and_loads_its_own_library(farm, arm_python, tmp_path, registry):
    folder = probe(tmp_path / "m")
    publish = folder, "--publish", registry
    farm_cache = {"KERNELPKG_CACHE": tmp_path / "farm"}
    cells = [build_one(*publish, *flags, env=farm_cache) for flags in (ARM, OLD, ARM, OLD)]
    assert [(cell["cpu"], cell["state"]) for cell in cells] == [
        ("aarch64", "built"),
        ("x86_64", "built"),
        ("aarch64", "published"),
        ("x86_64", "published"),
    ]

    download = "download-kernels", "probe==1", "--registry", registry
    (taken,) = report(*download, *ARM)["modules"]
    assert taken["digest"] == cells[0]["digest"]
    said = python(LOAD, "probe==1", env={"KERNELPKG_ON_MISS": "error"}).stdout
    assert "needs cpu aarch64, and this host has x86_64" in said
    kernelpkg(*download)
    for name in ("probe==1", folder):
        on_arm = ["aarch64 glibc 2.28", '"b"0.5 unsigned no GPU', "cannot take -1"]
        assert arm_python(LOAD, name) == on_arm
        here = python(LOAD, name).stdout.splitlines()
        assert here[1].startswith('"b"0.5 signed') and here[2] == "cannot take -1"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [ARM, OLD])
def test_a_bundle_holds_nothing_of_the_machine_that_built_it(farm, layer, tmp_path, flags):
    folder = probe(tmp_path / "m")
    bundle = bundle_of(cell := build_one(folder, *flags))
    assert set(bundle.requires) == {"cpu", "glibc", "tvm-ffi"}
    assert int(bundle.requires["glibc"].split(".")[1]) <= 28
    assert set(bundle.inputs.files) == set(PROBE)
    assert not [f for absent in bundle.inputs.absent for f in absent.folders if f.startswith("/")]
    assert all(name.startswith("TVMFFI") for name in image_of(cell).unversioned)

    (moved := tmp_path / "another layer").mkdir()
    shutil.copytree(layer / "toolchains", moved / "toolchains", True, copy_function=os.link)
    env = {"KERNELPKG_PATH": moved, "KERNELPKG_CACHE": tmp_path / "another cache"}
    assert build_one(folder, *flags, env=env)["digest"] == cell["digest"]


@pytest.mark.slow
def test_a_library_for_a_later_arm_requires_its_instructions(farm, tmp_path):
    folder = library(tmp_path / "m", cxx_flags=["-march=armv8.3-a"])
    flags = bundle_of(build_one(folder, *ARM)).requires["cpu-flags"]
    assert flags == "asimdrdm atomics crc32 fcma jscvt lrcpc"


@pytest.mark.slow
def test_an_ordinary_build_does_not_stand_for_an_old_glibc(farm, tmp_path):
    head = "#include <string>\nstd::string text(int n) { return std::string(n, 'a'); }"
    folder = library(tmp_path / "m", head)
    cells = [build_one(folder, *flags) for flags in ((), OLD, OLD, ())]
    assert [cell["state"] for cell in cells] == ["built", "built", "cached", "cached"]
    assert ["glibcxx" in bundle_of(cell).requires for cell in cells[:2]] == [True, False]


@pytest.mark.slow
def test_a_library_that_calls_cxx_elsewhere_shares_the_hosts_libstdcxx(farm, tmp_path):
    head = "#include <string>\nint count(const std::string&);"
    folder = library(tmp_path / "m", head, "count(std::string(99, 'a'))")
    assert "glibcxx" in bundle_of(build_one(folder, *OLD)).requires
    assert build_one(folder, *OLD)["state"] == "cached"


@pytest.mark.slow
def test_a_library_that_needs_a_newer_glibc_is_refused(farm, tmp_path):
    flags = ["/usr/lib/x86_64-linux-gnu/libc.so.6"]
    if not os.path.exists(flags[0]):
        pytest.skip("needs Debian's layout")
    folder = library(tmp_path / "m", 'extern "C" int gettid();', "gettid()", link_flags=flags)
    assert "needs glibc 2.30, which is newer than 2.28" in build_one(folder, *OLD, code=1)["error"]


@pytest.mark.slow
def test_what_needs_this_machines_libraries_is_refused(farm, tmp_path):
    site = write(tmp_path / "site", {"engine/__init__.py": "", "engine/e.h": "int rows();"})
    shared(site / "engine/libengine.so", "int rows() { return 1; }")
    installed(site, "engine", "1.0", "engine/e.h", "engine/libengine.so")
    head, headers = 'extern "C" {\n#include <e.h>\n}', {"include_dirs": ["${engine}"]}
    folders = [
        library(tmp_path / "a", name="a", link_flags=["-L${torch}/lib", "-lc10"]),
        library(tmp_path / "b", head, "rows()", name="b", **headers),
        library(tmp_path / "c", name="c", link_flags=["-lcufft"]),
        library(tmp_path / "d", name="d", cxx_flags=["-mavx2"]),
        library(tmp_path / "e", head, name="e", **headers),
    ]
    torch, calls, cufft, avx, plain = build(*folders, *ARM, env={"PYTHONPATH": site}, code=1)
    assert "libc10.so, which is for x86_64 and not aarch64" in torch["error"]
    assert "libengine.so, which is for x86_64 and not aarch64" in calls["error"]
    assert "--cpu=aarch64 --with cufft" in cufft["hint"] and "-mavx2" in avx["error"]
    assert plain["state"] == "built"
    assert build_one(folders[0], *ARM, "--dry-run", code=1)["error"] == torch["error"]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs Debian's g++ for Arm")
def test_debians_compiler_needs_only_the_cuda_libraries(arm_python, tmp_path, cache):
    folder = probe(tmp_path / "m")
    hint = build_one(folder, *ARM, code=1)["hint"]
    kernelpkg(*hint.split("`")[1].split()[1:])
    assert os.listdir(cache / "toolchains/aarch64") == [f"cuda-{real().cuda}"]
    assert "glibcxx" in bundle_of(build_one(folder, *ARM)).requires
    assert arm_python(LOAD, folder)[1] == '"b"0.5 unsigned no GPU'


@pytest.mark.slow
def test_flashinfer_generates_for_the_target_cpu(farm, arm_python, tmp_path, registry):
    env = installs.using(installs.install(installs.CURRENT), tmp_path / "workspace")
    name = "flashinfer/tiny.gen_module_by_cpu"
    publish = name, "--arch=9.0a", "--publish", registry
    digests = [build_one(*publish, *flags, env=env)["digest"] for flags in ((), ARM)]

    lock = "lock", name, "--registry", registry, "-o", tmp_path / "lock"
    assert {pin["digest"] for pin in report(*lock, env=env)["bundles"]} == set(digests)
    pod = env | {"KERNELPKG_CACHE": tmp_path / "cache"}
    (taken,) = report("download-kernels", name, "--registry", registry, *ARM, env=pod)["modules"]
    assert taken["digest"] == digests[1]
    assert "-fno-schedule-insns" in json.dumps(bundle_of(taken).recipe)
    script = "import sys, kernelpkg; print(kernelpkg.get(sys.argv[1]).load().answer())"
    assert arm_python(script, f"{taken['name']}=={installs.CURRENT}") == ["42"]


@pytest.mark.slow
def test_a_second_install_downloads_nothing(layer):
    env = {"KERNELPKG_CACHE": layer, "KERNELPKG_OFFLINE": "1"}
    install = "toolchain", "install", real().cuda, *ARM
    assert report(*install, env=env)["toolchains"][0]["usable"]
    assert report("toolchain", "list", *ARM, env=env)["toolchains"][0]["state"] == "the default"
    assert "OFFLINE" in kernelpkg(*install, "--glibc=2.17", env=env, code=1).stderr


def test_with_no_cross_toolchain_only_libraries_fail(tmp_path):
    folders = library(tmp_path / "a", name="a"), quick_module(tmp_path / "b", name="b")
    flags = "--cpu=linux/arm64", "--glibc=2.17", "--dry-run"
    refused, cubin = build(*folders, *flags, code=1)
    assert f"toolchain install {real().cuda} --cpu=aarch64 --glibc=2.17" in refused["hint"]
    assert (cubin["state"], cubin["cpu"]) == ("planned", None)
    refused = build_one(folders[0], *flags, env={"CXX": "g++"}, code=1)
    assert "compiles for x86_64" in refused["error"] and "CXX" in refused["hint"]
