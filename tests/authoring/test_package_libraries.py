"""`${NAME}/...` names an installed package's headers and libraries, and `load()` finds them."""

import shutil
import subprocess

import pytest

from kernelpkg.errors import InputError
from kernelpkg.sources.packages import package_folders, package_root
from tests.support.program import kernelpkg, python

SOURCE = """
#include <tvm/ffi/c_api.h>
#include <engine.h>
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt;
  out->v_int64 = engine();
  return 0;
}
"""
LOAD = """
import sys, kernelpkg
sys.modules["torch"] = None  # tvm-ffi would take seconds to import it
try:
    print(kernelpkg.get(sys.argv[1]).load().answer())
except kernelpkg.KernelpkgError as error:
    print(error)
"""


def shared(path, code, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", path, *map(str, flags)]
    subprocess.run(command, input=code.encode(), check=True)
    return path


def module_in(folder, headers, include_dir, link_flags):
    for top in (folder, headers):
        top.mkdir(parents=True, exist_ok=True)
    (headers / "engine.h").write_text('extern "C" int engine();\n')
    (folder / "lib.cc").write_text(SOURCE)
    (folder / "module.toml").write_text(
        'name = "lib"\nversion = "1"\nkind = "library"\nsources = ["lib.cc"]\n'
        f'include_dirs = ["{include_dir}"]\nlink_flags = {link_flags}\n'
    )
    return folder


def on_path(*sites):
    return {"PYTHONPATH": ":".join(map(str, sites))}


def test_a_namespace_packages_libraries_are_found_wherever_it_is(tmp_path, registry):
    """The first has no link for its soname, the second no soname, and the third is elsewhere."""
    one, two = tmp_path / "one", tmp_path / "two"
    (one / "acme" / "unrelated").mkdir(parents=True)
    top = two / "acme" / "engine" / "lib"
    base = one / "acme" / "base" / "lib" / "libbase.so.2"
    shared(base, "int base() { return 40; }", "-Wl,-soname,libbase.so.2")
    shared(top / "libmid.so", "int base(); int mid() { return base() + 1; }", base)
    flags = f"-L{top}", "-lmid", "-Wl,-soname,libengine.so.1"
    shared(top / "libengine.so", "int mid(); int engine() { return mid() + 1; }", *flags)
    link = ["-L${acme}/engine/lib", "-L${acme.base}/lib", "-lengine"]
    module = module_in(tmp_path / "lib", top.parent / "include", "${acme}/engine/include", link)
    kernelpkg("build", module, "--publish", registry, env=on_path(one, two))

    moved = on_path(one.rename(tmp_path / "moved one"), two.rename(tmp_path / "moved two"))
    kernelpkg("download-kernels", module, "--registry", registry, env=moved)
    assert [python(LOAD, name, env=moved).stdout for name in (module, "lib==1")] == ["42\n"] * 2

    next(tmp_path.glob("moved one/**/libbase.so.2")).unlink()
    refusal = python(LOAD, module, env=moved).stdout
    assert "libbase.so.2 (which libmid.so needs) was not found" in refusal


@pytest.mark.slow
def test_a_vendored_library_finds_those_of_its_own_package(tmp_path):
    """Its library needs one by an rpath, and two that need each other."""
    package = tmp_path / "mylib"
    far = shared(package / "far" / "libfar.so", "int far() { return 2; }", "-Wl,-soname,libfar.so")
    other = shared(
        package / "lib" / "libother.so",
        "int back(); int other() { return back(); }",
        "-Wl,-soname,libother.so",
    )
    code = "int far(), other(); int back() { return 40; } int engine() { return other() + far(); }"
    flags = far, other, "-Wl,-soname,libengine.so", "-Wl,-rpath,$ORIGIN/../far"
    shared(package / "lib" / "libengine.so", code, *flags)
    module_in(package / "m", package / "include", "../include", ["../lib/libengine.so"])
    kernelpkg("build", package / "m", "--vendor")
    moved = package.rename(tmp_path / "moved")
    assert python(LOAD, moved / "m", env={"KERNELPKG_ON_MISS": "error"}).stdout == "42\n"

    copy = shutil.copy(moved / "far" / "libfar.so", tmp_path / "libengine.so")
    shared(copy, "int engine() { return 7; }", "-Wl,-soname,libengine.so")
    taken = python(f"import ctypes; ctypes.CDLL({str(copy)!r})\n{LOAD}", moved / "m")
    assert f"will use {copy}" in taken.stderr


@pytest.mark.slow
def test_nvidias_own_wheel(tmp_path):
    if not any(package_folders("nvidia.cu13")):
        pytest.skip("needs NVIDIA's wheels for CUDA 13")
    link = ["-L${nvidia.cu13}/lib", "-l:libnvrtc.so.13"]
    module = module_in(tmp_path / "lib", tmp_path / "lib", ".", link)
    (module / "engine.h").write_text(
        'extern "C" int nvrtcVersion(int*, int*);\n'
        "static int engine() { int major, minor; nvrtcVersion(&major, &minor); return major; }\n"
    )
    kernelpkg("build", module, "--vendor")
    assert python(LOAD, module, env={"PATH": "", "CUDA_HOME": None}).stdout == "13\n"


def test_paths_in_two_parts_of_a_namespace_are_named(tmp_path, monkeypatch):
    for site, part in (("one", "a"), ("two", "b")):
        (tmp_path / site / "acme" / part).mkdir(parents=True)
        monkeypatch.syspath_prepend(tmp_path / site)
    assert package_root("acme", ["-L${acme}/a/lib"]) == str(tmp_path / "one" / "acme")
    with pytest.raises(InputError, match=r"write \$\{acme\.a\}"):
        package_root("acme", ["${acme}/a", "${acme}/b"])
    with pytest.raises(InputError, match="not installed"):
        package_root("acme.c", [])


def test_another_copy_of_a_plain_package_is_not_a_part_of_it(tmp_path, monkeypatch):
    for site in ("hidden", "imported"):
        (tmp_path / site / "acme").mkdir(parents=True)
        (tmp_path / site / "acme" / "__init__.py").touch()
        monkeypatch.syspath_prepend(tmp_path / site)
    (tmp_path / "hidden" / "acme" / "lib").mkdir()
    assert package_root("acme", ["-L${acme}/lib"]) == str(tmp_path / "imported" / "acme")


@pytest.mark.slow
def test_a_stub_is_linked_to_and_never_loaded(tmp_path):
    top = tmp_path / "site" / "acme"
    for path, answer in (("lib/stubs/libengine.so", 0), ("lib/libengine.so.1", 42)):
        shared(top / path, f"int engine() {{ return {answer}; }}", "-Wl,-soname,libengine.so.1")
    link = ["-L${acme}/lib/stubs", "-L${acme}/lib", "-lengine"]
    module = module_in(tmp_path / "lib", top / "include", "${acme}/include", link)
    kernelpkg("build", module, env=on_path(top.parent))
    assert python(LOAD, module, env=on_path(top.parent)).stdout == "42\n"
