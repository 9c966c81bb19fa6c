"""Loading `library` bundles. Each load is in a new process, since nothing is ever unloaded."""

import shutil
import subprocess
import sys

import pytest

from tests.support.program import kernelpkg, python

SOURCE = """
#include <cuda_runtime.h>
#include <tvm/ffi/c_api.h>
__global__ void nothing() {}
extern "C" int elsewhere();
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt;
  out->v_int64 = ANSWER;
  return 0;
}
"""
LOAD = """
import sys, kernelpkg
try:
    module = kernelpkg.get(sys.argv[1])
    assert module.load() is module.load()
    print(module.load().answer())
except kernelpkg.KernelpkgError as error:
    print(type(error).__name__, error)
"""


def built(folder, answer, link_flags=()):
    folder.mkdir()
    (folder / "answer.cu").write_text(SOURCE.replace("ANSWER", answer))
    (folder / "module.toml").write_text(
        'name = "answer"\nversion = "1"\nkind = "library"\nsources = ["answer.cu"]\n'
        f"link_flags = {list(link_flags)}\n"
    )
    kernelpkg("build", folder, "--arch", "9.0")
    return folder


def test_a_library_finds_the_cuda_runtime_with_no_toolkit_and_no_subprocess(tmp_path):
    module = built(tmp_path / "module", "cudaGetErrorName(cudaSuccess)[0]")
    sealed = """
import sys, tvm_ffi
def refuse(event, arguments):
    assert event not in ("subprocess.Popen", "os.posix_spawn"), arguments
sys.addaudithook(refuse)
"""
    bare = {"PATH": "", "CUDA_HOME": None, "LD_LIBRARY_PATH": None}
    assert python(sealed + LOAD, module, env=bare).stdout == f"{ord('c')}\n"


@pytest.mark.slow
def test_a_dependency_is_found_in_a_wheel_or_a_toolkit_and_named_where_it_is_not(tmp_path):
    soname = "libelsewhere.so"
    (libraries := tmp_path / "toolkit" / "lib64").mkdir(parents=True)
    subprocess.run(
        ["cc", "-shared", "-xc", "-", f"-Wl,-soname,{soname}", "-o", libraries / soname],
        input=b"int elsewhere() { return 42; }",
        check=True,
    )
    module = built(tmp_path / "module", "elsewhere()", [f"-L{libraries}", "-lelsewhere"])
    assert python(LOAD, module, env={"CUDA_HOME": libraries.parent}).stdout == "42\n"

    shutil.copytree(libraries, tmp_path / "site" / "nvidia" / "elsewhere" / "lib")
    in_a_wheel = f"import sys; sys.path.append({str(tmp_path / 'site')!r})\n"
    assert python(in_a_wheel + LOAD, module).stdout == "42\n"

    refusal = python(LOAD, module).stdout
    assert refusal.startswith(
        "LaunchError cannot load answer: libelsewhere.so was not found\nhint: "
    )


def test_a_noexec_mount_is_named(tmp_path, cache):
    (mount := tmp_path / "mount").mkdir()
    mounting = f"mount -t tmpfs -o noexec none {mount} && "
    privately = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.call([*privately, mounting + "true"]):
        pytest.skip("needs a mount namespace")
    module = built(tmp_path / "module", "42")
    copying = f"cp -r {cache} {mount} && KERNELPKG_CACHE={mount}/cache "
    refusal = subprocess.check_output(
        [*privately, mounting + copying + '"$@"', "sh", sys.executable, "-c", LOAD, module],
        text=True,
    )
    assert f"the cache is on {mount}, which is mounted noexec" in refusal


def test_a_cubin_module_is_not_a_library(scale):
    kernelpkg("build", scale, "--arch", "9.0")
    assert (
        "scale is a cubin module, not a library\nhint: use module.kernels"
        in python(LOAD, scale).stdout
    )
