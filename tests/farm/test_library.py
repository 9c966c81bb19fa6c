"""Library bundles, built with no GPU and no driver."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest

from build_farm.toolchains.components import how_to_get
from kernelpkg.errors import FormatError
from kernelpkg.host import facts
from kernelpkg.model import elf
from kernelpkg.model.arch import Cuda, parse_arch
from tests.farm.kit import (
    build,
    build_one,
    bundle_of,
    differences,
    module,
    quick_module,
    real,
    write,
)
from tests.support.program import REPO, python

pytest.importorskip("tvm_ffi")


def library(folder, files, **manifest):
    sources = [name for name in files if name.endswith((".cu", ".cc", ".cpp"))]
    return module(folder, files, kind="library", sources=sources, **manifest)


def image_of(cell):
    return Path(cell["path"], "module.so").read_bytes()


def test_the_example_builds_and_loads_with_no_driver():
    cell = build_one(REPO / "examples/saxpy", "--arch=9.0")
    bundle = bundle_of(cell)
    assert set(bundle.inputs.files) == {"binding.cc", "kernel.cu", "kernel.cuh"}
    assert bundle.requires.keys() == {"cpu", "glibc", "glibcxx", "cxxabi", "tvm-ffi"}
    assert bundle.requires["tvm-ffi"] == facts.lookup("tvm-ffi")
    assert f"libcudart.so.{real().cuda.major}" in bundle.libraries
    assert not any(name.startswith("libcuda.") for name in bundle.libraries)
    script = """
        import sys, kernelpkg, numpy
        try:
            kernelpkg.get(sys.argv[1]).load().saxpy(2.0, numpy.ones(2), numpy.ones(2))
        except ValueError as error:
            print(error)
    """
    assert "float32 CUDA tensors" in python(script, REPO / "examples/saxpy").stdout


def test_flags_cubins_and_the_linkers_files(tmp_path):
    files = {
        "a.cc": """
            extern "C" int from_archive(), other();
            extern "C" const char __tvm_ffi__cubin_blob[], __tvm_ffi__cubin_blob_end[];
            extern "C" int total() {
              int size = __tvm_ffi__cubin_blob_end - __tvm_ffi__cubin_blob;
              return N + other() + from_archive() + size;
            }""",
        "b.cpp": 'extern "C" int other() { return N; }',
        "blob.cubin": "four",
        "exports.map": "{ global: total; local: *; };",
        "lib/helper.c": "int from_archive(void) { return 3000; }",
    }
    folder = library(
        tmp_path / "a $b,'c",
        files,
        cxx_flags=["-DN=10"],
        source_flags={"b.cpp": ["-DN=200"]},
        link_flags=[
            "-Learly",
            "-L${.}/lib",
            "-lhelper",
            "-lcuda",
            "-Wl,-Bsymbolic",
            "-Wl,--version-script=exports.map",
        ],
        embedded_cubins={"blob": "blob.cubin"},
    )
    archive = "g++ -x c -fPIC -c helper.c && ar rc libhelper.a helper.o"
    subprocess.run(archive, shell=True, cwd=folder / "lib", check=True)
    cell = build_one(folder)
    loaded = ctypes.CDLL(f"{cell['path']}/module.so")
    assert loaded.total() == 3214 and not hasattr(loaded, "other")
    assert {"lib/libhelper.a", "exports.map", "blob.cubin"} < set(bundle_of(cell).inputs.files)
    assert differences(folder, cell) == []
    write(folder, {"early/libhelper.so": ""})
    assert differences(folder, cell) == ["early/libhelper.so is new, and would be included"]


def test_a_device_linked_library_that_calls_the_driver_is_identical_from_any_folder(
    tmp_path, new_cache
):
    files = {
        "k.cu": """
            #include <cuda.h>
            __device__ int twice(int);
            namespace { __global__ void k(int* out) { *out = twice(*out); } }
            void go() { cuInit(0); k<<<1, 1>>>(nullptr); }""",
        "twice.cu": "__device__ int twice(int x) { return 2 * x; }",
    }
    cells = [
        build_one(
            library(tmp_path / name, files, flags=["-rdc=true", "-lineinfo"]),
            env={"KERNELPKG_CACHE": new_cache(tmp_path / name / "cache")},
        )
        for name in ("one", "and another")
    ]
    assert cells[0]["digest"] == cells[1]["digest"]
    linked = elf.read_library(image_of(cells[0]))
    assert "libcuda.so.1" in linked.needed and not linked.rpath
    assert not [name for name in linked.undefined if "RegisterLinkedBinary" in name]


def test_a_missing_header_is_reported_before_anything_is_compiled(tmp_path, toolkit):
    files = {"a.cu": "__global__ void k() {}", "z.cu": "#include <cusolver_next.h>\n"}
    cell = build_one(library(tmp_path / "m", files), code=1)
    assert "z.cu needs the header cusolver_next.h" in cell["error"]
    assert f"pip install 'cuda-toolkit[cusolver]=={real().cuda}.*'" in cell["hint"]
    assert toolkit.compiles == 0
    assert "[curand]" in how_to_get("curand_kernel.h", Cuda(13, 0))


def test_following_the_hint_succeeds_whatever_toolkit_compiles(tmp_path):
    """A wheel brings headers, and a library with no unversioned name."""
    files = {"a.cc": '#include <cufftNext.h>\nextern "C" int f() { return cufftNext(); }'}
    folder = library(tmp_path / "m", files, link_flags=["-lcufftNext"])
    assert "cuda-toolkit[cufft]" in build_one(folder, code=1)["hint"]
    major = real().cuda.major
    wheel = write(
        tmp_path / "site/nvidia" / (f"cu{major}" if major > 12 else "cufft"),
        {
            "include/cufftNext.h": 'extern "C" int cufftNext();',
            "lib/a.c": "int cufftNext(){return 0;}",
        },
    )
    env = {"PYTHONPATH": tmp_path / "site"}
    assert "the library cufftNext is missing" in build_one(folder, env=env, code=1)["error"]
    link = "g++ -x c -shared -fPIC a.c -Wl,-soname,libcufftNext.so.12 -o libcufftNext.so.12"
    subprocess.run(link, shell=True, cwd=wheel / "lib", check=True)
    bundle = bundle_of(build_one(folder, env=env))
    assert "libcufftNext.so.12" in bundle.libraries and list(bundle.inputs.files) == ["a.cc"]


def test_a_library_that_uses_pythons_full_api_requires_this_python(tmp_path):
    if not real().find_header("Python.h"):
        pytest.skip("needs Python's headers")
    folders = [
        library(tmp_path / name, {"a.cc": "#include <patchlevel.h>\n"}, name=name, cxx_flags=flags)
        for name, flags in (("full", []), ("limited", ["-DPy_LIMITED_API=0x030b0000"]))
    ]
    requires = [bundle_of(cell).requires.get("python") for cell in build(*folders)]
    assert requires == [facts.lookup("python"), None]


def test_an_rpath_is_refused(tmp_path):
    folder = library(tmp_path / "m", {"a.cc": ""}, link_flags=["-Wl,-rpath,/opt/lib"])
    assert "ties the library to this machine" in build_one(folder, code=1)["error"]


def test_the_rpath_that_condas_gxx_adds_is_left_out(tmp_path):
    (specs := tmp_path / "specs").write_text(f"*link:\n+ %{{!static:-rpath {tmp_path}}}\n\n")
    (gxx := tmp_path / "g++").write_text(f'#!/bin/sh\nexec {real().cxx.path} -specs={specs} "$@"')
    gxx.chmod(0o755)
    folder = library(tmp_path / "m", {"a.cc": 'extern "C" int answer() { return 42; }'})
    cell = build_one(folder, env={"CXX": gxx})
    assert not elf.read_library(image_of(cell)).rpath
    assert ctypes.CDLL(f"{cell['path']}/module.so").answer() == 42


def test_the_elf_reader_raises_only_format_errors(tmp_path):
    cell = build_one(quick_module(tmp_path / "m"), "--arch=9.0a")
    cubin = Path(cell["path"], "k.cubin").read_bytes()
    assert elf.cubin_arch(cubin) == parse_arch("9.0a")
    program = Path(shutil.which("true")).read_bytes()
    assert "libc.so.6" in elf.read_library(program).needed
    refused = 0
    for image in (cubin, program):
        places = [*range(64), *range(1000, 3000, 13), *range(len(image) - 2000, len(image), 3)]
        damaged = [image[:at] + b"\xff" + image[at + 1 :] for at in places]
        for data in (*damaged, *(image[:at] for at in places)):
            for read in (elf.cubin_arch, elf.read_library):
                try:
                    read(data)
                except FormatError:
                    refused += 1
    assert refused > 1000
