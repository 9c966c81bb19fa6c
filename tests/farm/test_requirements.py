"""A library requires all that it needs of a host, however it is asked for."""

import os
import shutil
import subprocess

import pytest

from kernelpkg.cache.lookup import rejection_reason
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import seal
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.model.identity import Inputs
from kernelpkg.sources.find import Wanted
from tests.farm.kit import build, build_one, bundle_of, module, real, write
from tests.support.program import edit, kernelpkg, python

pytest.importorskip("tvm_ffi")

SOURCE = """
#include <tvm/ffi/c_api.h>
extern "C" int __tvm_ffi_value(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt, out->v_int64 = VALUE;
  return 0;
}
"""
LOAD = """
import sys, kernelpkg
for name in sys.argv[1:]:
    try:
        print(kernelpkg.get(name).load().value())
    except kernelpkg.KernelpkgError as error:
        print(error.message)
"""


def library(folder, head="", value="1", **manifest):
    files = {"a.cc": head + SOURCE.replace("VALUE", value)}
    return module(folder, files, kind="library", sources=["a.cc"], **manifest)


def shared(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-xc", "-", "-shared", "-fPIC", "-o", path, *flags]
    subprocess.run(command, input=source.encode(), check=True)


def installed(site, name, version, *files):
    record = "".join(f"{file},,\n" for file in files)
    return write(site, {f"{name}-{version}.dist-info/RECORD": record})


def reason(requires, **facts):
    return why_not("library", Target(), requires, Host(Arch(9, 0), fact=facts.get))


def test_releases_of_one_version_are_in_order():
    versions = ["0.1.9.dev3", "0.1.9rc1", "0.1.9", "0.1.9.post1", "0.1.9.post2", "0.1.10"]
    for index, needed in enumerate(versions):
        taken = [v for v in versions if not reason({"tvm-ffi": needed}, **{"tvm-ffi": v})]
        assert taken == versions[index:]


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="needs g++ for x86")
def test_the_instruction_sets_that_flags_allow_are_required(tmp_path):
    bundle = bundle_of(build_one(library(tmp_path / "m", cxx_flags=["-march=haswell", "-mno-fma"])))
    flags = bundle.requires["cpu-flags"]
    assert {"avx2", "bmi1", "pni"} < set(flags.split()) and "fma" not in flags
    older = {"cpu-flags": flags.replace("avx2", "")}
    assert reason({"cpu-flags": flags}, **older) == "needs a CPU with avx2"
    assert reason({"cpu-flags": flags}, **{"cpu-flags": f"fpu {flags}"}) is None


@pytest.mark.skipif(not shutil.which("aarch64-linux-gnu-g++"), reason="needs a compiler for ARM")
def test_a_cross_compiler_gets_its_own_units_and_requirements(tmp_path, toolkit):
    if not (toolkit.home / "targets/x86_64-linux").is_dir():
        pytest.skip("needs a system toolkit")
    (toolkit.home / "targets").unlink()
    (toolkit.home / "targets").mkdir()
    for cpu in ("x86_64", "sbsa", "aarch64"):
        (toolkit.home / f"targets/{cpu}-linux").symlink_to(
            toolkit.original / "targets/x86_64-linux"
        )
    folder = library(tmp_path / "m", link_flags=["-L."])
    (folder / "libcudart.so").write_text("/* an empty linker script */")
    arm = {"CXX": "aarch64-linux-gnu-g++"}
    cells = [build_one(folder, env=env) for env in (None, arm, arm)]
    assert [(cell["state"], cell["compiled"]) for cell in cells] == [
        ("built", 1),
        ("built", 1),
        ("cached", 0),
    ]
    edit(folder / "module.toml", "link_flags", 'cxx_flags = "-march=armv8-a+crc"\nlink_flags')
    requires = bundle_of(build_one(folder, env=arm)).requires
    assert (requires["cpu"], requires["cpu-flags"]) == ("aarch64", "crc32")


def test_a_package_is_required_if_its_library_is_called(tmp_path, registry):
    site = write(tmp_path / "site", {"engine/__init__.py": "", "engine/e.h": "int rows();"})
    shared(site / "engine/libengine.so", "int rows() { return 1; }")
    head = 'extern "C" {\n#include <e.h>\n}'
    link = {"link_flags": ["-L${engine}", "-lengine"]}
    ways = {"linked": ("rows()", link), "unlinked": ("rows()", {}), "unused": ("1", link)}
    folders = [
        library(tmp_path / name, head, value, name=name, include_dirs=["${engine}"], **options)
        for name, (value, options) in ways.items()
    ]
    env = {"PYTHONPATH": site}
    assert "file:engine/libengine.so" in bundle_of(build_one(folders[0], env=env)).requires

    installed(site, "the_engine", "1.0", "engine/e.h", "engine/libengine.so")
    build(*folders, "--publish", registry, env=env)
    labels, lock = [f"{name}==1" for name in ways], tmp_path / "lock"
    kernelpkg("lock", *labels, "--registry", registry, "-o", lock)
    kernelpkg("download-kernels", *labels, "--registry", registry, env=env)
    (site / "the_engine-1.0.dist-info").rename(site / "the_engine-2.0.dist-info")
    for settings in ({}, {"KERNELPKG_LOCK": lock}):
        said = python(LOAD, *labels, env=env | settings | {"KERNELPKG_ON_MISS": "error"}).stdout
        assert said.count("needs package:the-engine 1.0, and this host has 2.0") == 2
        assert said.endswith("\n1\n")


def test_a_bundle_with_no_such_requirement_is_checked_by_the_linked_file():
    inputs = Inputs({"${engine}/libengine.so": "ab" * 32})
    record = {"inputs": inputs, "libraries": ["libengine.so.1"]}
    bundle = seal("m", {"kind": "library"}, Target(), {}, **record)
    hosts = (Host(Arch(9, 0), fact={"file:engine/libengine.so": d}.get) for d in ("abab", "cd"))
    found = [rejection_reason(bundle, Wanted("m", "1"), host, (), False) for host in hosts]
    assert found == [None, "was linked to another ${engine}/libengine.so than this host has"]


def test_a_library_that_would_be_sought_by_its_path_is_refused(tmp_path):
    folder = library(tmp_path / "m", 'extern "C" int f();', "f()", link_flags=["${.}/libf.so"])
    shared(folder / "libf.so", "int f() { return 1; }")
    assert "-L and -l:libf.so" in build_one(folder, code=1)["hint"]
    edit(folder / "module.toml", '"${.}/libf.so"', '"-L.", "-l:libf.so"')
    assert "libf.so" in bundle_of(build_one(folder)).libraries


def test_a_bundle_that_the_builder_would_reject_is_not_already_published(tmp_path, registry):
    folder = library(tmp_path / "m")
    states = []
    for version in ("0.1.9.post1", "0.1.9", "0.1.10"):
        env = {"PYTHONPATH": installed(tmp_path / version, "apache_tvm_ffi", version)}
        states.append(build_one(folder, "--publish", registry, env=env)["state"])
    assert states == ["built", "built", "published"]


def test_a_cuda_runtime_that_lacks_a_symbol_is_refused(tmp_path, toolkit, registry):
    """First as a miss, for a later minor release. Then at the load, for a bundle with no list."""
    major = real().cuda.major
    soname = f"libcudart.so.{major}"
    flags = f"-Wl,-soname,{soname}", "-Wl,--default-symver"
    options = {"link_flags": ["-L.", "-lcudart"]}
    folder = library(tmp_path / "m", 'extern "C" int cudaLater();', "cudaLater()", **options)
    shared(folder / "libcudart.so", "int cudaLater() { return 42; }", *flags)
    build_one(folder)
    assert "CUDA runtime" in (said := python(LOAD, folder).stdout) and "cudaLater" in said

    toolkit.pretend_to_be(f"{major}.99")
    build_one(folder, "--publish", registry)
    download = "download-kernels", "m==1", "--registry", registry
    assert (
        f"needs cudaLater from the CUDA {major}.99 runtime" in kernelpkg(*download, code=1).stderr
    )
    shared(tmp_path / "site/nvidia/later/lib" / soname, "int cudaLater() { return 42; }", *flags)
    kernelpkg(*download, env=(env := {"PYTHONPATH": tmp_path / "site"}))
    assert python(LOAD, "m==1", env=env).stdout == "42\n"


def test_a_second_library_never_uses_the_first_ones_data(tmp_path):
    head = "inline volatile int& table() {{ static volatile int size = {}; return size; }}"
    ways = [("own", 1), ("own", 2), ("first", 3), ("first", 4), ("same", 3), ("other", 5)]
    folders = [
        library(
            tmp_path / f"{name}{size}",
            head.format(size),
            "table()",
            name=name,
            cxx_flags=["-fno-gnu-unique"] * (name == "own"),
        )
        for name, size in ways
    ]
    build(*folders)
    lines = python(LOAD, *folders).stdout.splitlines()
    said = ["refused" if "whose static data it would use" in line else line for line in lines]
    assert said == ["1", "2", "3", "refused", "3", "refused"]
