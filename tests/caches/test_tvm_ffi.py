"""Real `tvm_ffi.cpp` builds, under `record` and `run`."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kernelpkg.jit.adapter import NotCovered
from kernelpkg.jit.ninja_file import read_build
from tests.caches.kit import NO_COMPILER, new_pod, outcomes, run
from tests.support import server as faults
from tests.support.program import environment, kernelpkg

INLINE = """
import pathlib, tvm_ffi.cpp
module = tvm_ffi.cpp.load_inline(
    "answer",
    cuda_sources='''
        #include <base.h>
        __global__ void fill(int* out) { *out = BASE; }
        int answer() { return BASE + sizeof(WORD); }
    ''',
    functions="answer",
    extra_cuda_cflags=["-DWORD='unsigned int'"],
    extra_include_paths=[str(pathlib.Path(__file__).with_name("include"))],
)
print("answer", module.answer())
"""
FROM_FILE = """
import sys, tvm_ffi.cpp
module = tvm_ffi.cpp.load("plain", cpp_files="plain.cc", extra_ldflags=sys.argv[1:])
print("answer", module.answer())
"""
PLAIN = """
#include <tvm/ffi/c_api.h>
extern "C" int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt, out->v_int64 = 7;
  return 0;
}
"""
TOOL = {"TVM_FFI_CUDA_ARCH_LIST": "9.0", "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}


@pytest.fixture
def plain():
    Path("plain.cc").write_text(PLAIN)
    return "--", sys.executable, "-c", FROM_FILE


def test_an_inline_build_is_served_in_a_pod_with_no_compiler():
    Path("app/include").mkdir(parents=True)
    Path("app/main.py").write_text(INLINE)
    Path("app/include/base.h").write_text("#define BASE 38\n")
    record = "record", "-o", "recorded", "--", sys.executable, "app/main.py"
    assert "answer 42" in kernelpkg(*record, env=TOOL).stdout
    kernelpkg("build", "recorded", "--publish", "registry")

    shutil.move("app", "moved")
    command = "recorded", "--registry", "registry", "--", sys.executable, "moved/main.py"
    slim = TOOL | new_pod("pod") | NO_COMPILER
    report, printed = run(*command, env=slim)
    assert report["warm"] and "answer 42" in printed
    assert outcomes(report) == [("tvm-ffi/answer", "served")]

    Path("moved/include/base.h").write_text("#define BASE 39\n")
    report, printed = run(*command, env=TOOL | new_pod("edited"))
    assert outcomes(report) == [("tvm-ffi/answer", "compiled")] and "answer 43" in printed


@pytest.mark.parametrize("variable", ["NVCC_APPEND_FLAGS", "CPATH", "LIBRARY_PATH"])
def test_a_variable_that_the_farm_would_clear_leaves_the_build_to_tvm_ffi(variable, tmp_path):
    script = """if True:
        import tvm_ffi.cpp
        try:
            tvm_ffi.cpp.load_inline("flagged", cuda_sources="int x;", extra_ldflags=["-lm"])
        except FileNotFoundError as error:
            print("it went on to", error.filename)
    """
    env = TOOL | NO_COMPILER | {variable: tmp_path}
    _, printed = run("--", sys.executable, "-c", script, env=env)
    assert f"{variable} is set" in printed and "it went on to ninja" in printed


def test_each_folder_and_each_reload_has_its_own_static_data():
    Path("plain.cc").write_text(
        PLAIN.replace("7", "++calls").replace("extern", "static int calls;\nextern")
    )
    script = """if True:
        import tvm_ffi.cpp
        def count(folder, **options):
            module = tvm_ffi.cpp.load("n", cpp_files="plain.cc", build_directory=folder, **options)
            return module.answer()
        print("counts", count("a"), count("b"), count("c", keep_module_alive=False), count("a"))
    """
    assert "counts 1 1 1 2" in run("--", sys.executable, "-c", script, env=TOOL)[1]


@pytest.mark.slow
def test_an_edit_is_built_and_recorded_under_another_label(plain):
    for answer in ("7", "8"):
        Path("plain.cc").write_text(PLAIN.replace("7", answer))
        assert f"answer {answer}" in kernelpkg("record", "-o", "recorded", *plain, env=TOOL).stdout
        kernelpkg("build", "recorded", "--publish", "registry")


@pytest.mark.slow
def test_a_build_for_one_arch_does_not_answer_for_another_that_the_gpu_runs():
    Path("plain.cu").write_text(PLAIN)
    command = (
        "--",
        sys.executable,
        "-c",
        FROM_FILE.replace('cpp_files="plain.cc"', 'cuda_files="plain.cu"'),
    )
    kernelpkg("record", "-o", "recorded", *command, env=TOOL)
    for arch, outcome in (("9.0", "served"), ("9.0a", "compiled")):
        report, _ = run(*command, env=TOOL | {"TVM_FFI_CUDA_ARCH_LIST": arch})
        assert outcomes(report) == [("tvm-ffi/plain", outcome)]


@pytest.mark.slow
def test_a_hit_of_tvm_ffis_own_stays_a_hit(plain):
    subprocess.run(plain[1:], env=environment(TOOL), check=True)
    report, printed = run(*plain, env=TOOL)
    assert report["warm"] and "answer 7" in printed


@pytest.mark.slow
def test_what_the_farm_refuses_is_left_to_tvm_ffi(plain):
    report, printed = run(*plain, "-Wl,-rpath,/opt", env=TOOL)
    assert not report["warm"] and "answer 7" in printed
    assert "tvm-ffi/plain is left to tvm-ffi" in printed and "rpath" in printed

    recording = kernelpkg("record", "-o", "recorded", *plain, "-Wl,-rpath,/opt", env=TOOL, code=1)
    assert "tvm-ffi/plain is not covered" in recording.stderr


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("-c $in", "-fnew -c $in", "does not know: compile"),
        ("link a.o", "embed_cubin a.o", "does not know: embed_cubin"),
        ("a.cc\n", "a.cc\n  cxxflags = -O0\n", "does not know: compile"),
        ("-O2", "-O$level", "would expand"),
        ("-O2", "-DPLACE=$$HOME", "would expand"),
        ("-O2", "`pkg-config --cflags x`", "would expand"),
        ("link a.o", "link a.o /x/given.o", "an object file that it does not compile"),
        ("cxxflags = ", "cxx = g++ -DV=2\ncxxflags = ", "CXX has flags"),
        ("a.cc", "a.txt", "does not name its language"),
    ],
)
def test_a_build_that_is_not_understood_is_not_covered(old, new, reason):
    text = (
        "cxxflags = -O2\nrule compile\n  command = $cxx -MMD -MF $out.d $cxxflags -c $in -o $out\n"
        "rule link\n  command = $cxx $in $ldflags -o $out\n"
        "build a.o: compile /x$:y/a.cc\nbuild a.so: link a.o\n"
    )
    assert read_build(text).sources == ("/x:y/a.cc",)
    with pytest.raises(NotCovered, match=reason):
        read_build(text.replace(old, new))


@pytest.mark.slow
def test_a_start_has_not_settled_while_it_waits_for_a_module(plain, server):
    def late(handler):
        time.sleep(3)
        faults.honest(handler)

    env = TOOL | {"KERNELPKG_ALLOW_UNSIGNED": "1", "KERNELPKG_SETTLE_TIME": "0.5"}
    kernelpkg("record", "-o", "recorded", *plain, env=env)
    kernelpkg("build", "recorded", "--publish", server.root)
    server.inject(late)
    said = kernelpkg("run", *plain, env=env | new_pod("pod") | NO_COMPILER).stderr
    assert "waiting for tvm-ffi/plain" in said and "not warm" not in said
