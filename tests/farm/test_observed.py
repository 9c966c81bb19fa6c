"""What the tools read is an input, however it was named. What cannot be seen is refused."""

import ctypes
import os
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w

from build_farm.compile.preprocessed import with_files_under
from kernelpkg.model.manifest import Manifest, parse_manifest
from tests.farm.kit import (
    KERNEL,
    SLIM,
    build,
    build_one,
    differences,
    module,
    quick_module,
    real,
    wrapped_gxx,
    write,
)
from tests.support.program import kernelpkg, python


def host_library(folder, source, files=None, **manifest):
    files = {"a.cc": source} | (files or {})
    return module(folder, files, kind="library", sources=["a.cc"], **manifest)


def test_a_cached_unit_is_not_reused_once_a_file_that_ptxas_read_is_edited(tmp_path):
    options = write(tmp_path, {"options": "-O0"}) / "options"
    source = KERNEL.replace("VALUE", "out[1] * 3")
    folder = quick_module(tmp_path / "m", {"k.cu": source}, ["-Xptxas", f"-optf={options}"])
    before = build_one(folder)
    options.write_text("-O3")
    assert differences(folder, before) == [f"{options} differs"]
    after = build_one(folder)
    assert len({Path(cell["path"], "k.cubin").read_bytes() for cell in (before, after)}) == 2


def test_the_assembler_reads_the_modules_folder_on_record(tmp_path):
    source = 'asm(".globl data; data: .incbin \\"" FILE "\\"");'
    flags = ['-DFILE="${.}/data"']
    folder, found = host_library(tmp_path / "m", source, cxx_flags=flags), []
    for text in "12":
        write(folder, {"data": text})
        library = ctypes.CDLL(f"{build_one(folder)['path']}/module.so")
        found.append(ctypes.c_char.in_dll(library, "data").value)
    assert found == [b"1", b"2"]


def test_a_system_folder_counts_only_where_the_manifest_names_it(tmp_path):
    site = write(tmp_path / "site", {"tiles.h": ""})
    env = {"CXX": wrapped_gxx(tmp_path, f'exec "$GXX" -isystem {site} "$@"')}
    ways = [{}, {"include_dirs": [str(site)]}, {"cxx_flags": [f"--include-directory={site}"]}]
    folders = [
        host_library(tmp_path / f"m{n}", "#include <tiles.h>", name=f"m{n}", **way)
        for n, way in enumerate(ways)
    ]
    cells = build(*folders, env=env)
    (site / "tiles.h").write_text("//")
    found = list(map(differences, folders, cells))
    assert found == [[], ["${1}/tiles.h differs"], [f"{site}/tiles.h differs"]]


def test_a_link_that_is_swapped_while_the_compiler_reads_spoils_the_build(tmp_path):
    files = {"old/v.h": "int old;", "new/v.h": "int young;"}
    folder = host_library(tmp_path / "m", "#include <v.h>", files, include_dirs=["link"])
    (folder / "link").symlink_to("old")
    there_and_back = f"""case "$*" in *-E*a.cc*)
        ln -sfn new {folder}/link; "$GXX" "$@"; ln -sfn old {folder}/link; exit;; esac
        exec "$GXX" "$@" """
    cell = build_one(folder, env={"CXX": wrapped_gxx(tmp_path, there_and_back)}, code=1)
    assert "changed during the build: link/v.h differs" in cell["error"]


def test_a_compiler_that_cannot_be_observed_is_refused(tmp_path):
    env = {"CXX": wrapped_gxx(tmp_path, 'unset LD_PRELOAD; exec "$GXX" "$@"')}
    cell = build_one(host_library(tmp_path / "m", ""), env=env, code=1)
    assert "cannot be observed" in cell["error"] and "LD_PRELOAD" in cell["hint"]


def test_nvrtc_refuses_what_it_cannot_list(tmp_path):
    real("nvrtc")
    computed = "#define TEXT(x) #x\n#if __has_include(TEXT(a.h))\n#endif\n"
    folders = [
        module(tmp_path / "a", {"k.cu": computed}, name="a"),
        module(tmp_path / "b", name="b", flags=["-Xptxas", "--options-file=/dev/null"]),
        module(tmp_path / "c", name="c", flags=["-Xcompiler=--include-directory=first"]),
    ]
    for cell in build(*folders, env=SLIM, code=1):
        assert "cannot be observed" in cell["error"]


def test_two_compilers_of_one_version_share_no_unit(tmp_path):
    source = 'extern "C" int wraps() { volatile char c = -1; return c > 0; }'
    folder, values = host_library(tmp_path / "m", source), []
    for sign in ("signed", "unsigned"):
        script = f'case "$*" in *-E*) exec "$GXX" "$@";; esac; exec "$GXX" -f{sign}-char "$@"'
        shutil.rmtree(tmp_path / "cache/bundles", ignore_errors=True)
        cell = build_one(folder, env={"CXX": wrapped_gxx(tmp_path / sign, script)})
        values.append(ctypes.CDLL(f"{cell['path']}/module.so").wraps())
    assert values == [0, 1]


@pytest.mark.parametrize("script", [None, "exit 127"])
def test_a_cxx_that_cannot_be_used_is_an_error(tmp_path, script):
    path = wrapped_gxx(tmp_path, script) if script else tmp_path / "absent"
    cell = build_one(quick_module(tmp_path / "m"), env={"CXX": path}, code=1)
    assert f"CXX is {path}" in cell["error"] and "unset it" in cell["hint"]


def test_ptx_is_never_dropped_silently(tmp_path):
    flags = ["-gencode=arch=compute_90,code=[sm_90,compute_90]"]
    folder = quick_module(tmp_path / "m", flags=flags, archs=["9.0+PTX"])
    assert "write 9.0, and" in kernelpkg("build", folder, "--arch=9.0+PTX", code=1).stderr
    said = kernelpkg("build", folder, env={"KERNELPKG_ARCH": "8.0+ptx"}).stderr
    assert all(f"{text} asks for PTX" in said for text in ("9.0+PTX", "8.0+ptx", flags[0]))


def test_a_manifest_that_kernelpkg_writes_keeps_each_flag_whole():
    flags = ("-DLIMIT=N -DELTA", "-O3 -g", "-DTEXT='a' \"b\" ", "-Xcompiler", "-DA -DB")
    lists = {"flags": flags, "cxx_flags": flags, "link_flags": ("-L a b", *flags)}
    manifest = Manifest("m", "1", ("a.cu",), "library", source_flags={"a.cu": flags}, **lists)
    assert parse_manifest(tomllib.loads(tomli_w.dumps(manifest.to_table()))) == manifest


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_flag_reaches_a_background_jobs_compiler_whole(tmp_path, compiler):
    real(compiler)
    source = 'constexpr int N = 9, DELTA = 2; static_assert(A == 7 && B == 7, "");\n' + KERNEL
    flags = ["-DVALUE=1", "-DA='N -DELTA'", "-Xcompiler", "-DB='N -DELTA'"]
    make = quick_module if compiler == "nvcc" else module
    folder = make(tmp_path / "m", {"k.cu": source}, flags=flags)
    script = "import sys, kernelpkg; assert kernelpkg.get(sys.argv[1]).wait(120)"
    python(script, folder, env=SLIM if compiler == "nvrtc" else None)


@pytest.mark.parametrize(
    "code",
    [
        'R""""(\n# 2 "inside"\n)""""',
        'u8R"x(\n)"\n# 2 "inside"\n)x"',
        '"R\\"(" R"(\n# 2 "inside"\n)"',
        '\'"\', 1\'000, R"(\n# 2 "inside"\n)" R"(\n# 3 "inside"\n)"',
        '"ERROR"("a")',
        'FOR"(not raw"',
    ],
)
def test_only_line_markers_are_rewritten(code):
    text = f'# 1 "@a.cu"\n{code};\n# 0 "<built-in>"\n# 5 "@b.h" 1\n")";\n'
    found = with_files_under("/root/", os.fsencode(text.replace("@", "")))
    assert found == os.fsencode(text.replace("@", "/root/"))
