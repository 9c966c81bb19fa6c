"""A bundle records every file that decided it, and no other."""

import os
import shutil
from pathlib import Path

import pytest

from tests.farm.kit import (
    KERNEL,
    SLIM,
    build_one,
    bundle_of,
    differences,
    module,
    quick_module,
    real,
    write,
)

SOURCE = """\
#include <cuda_fp16.h>
#include "../outside.h"
#include "guarded.h"
#include "sub/again.h"
#include <vendor.h>
#include "{absolute}"
#define COMPUTED "computed.h"
#include COMPUTED
#if __has_include("tested.h") && !__has_include(<optional.h>)
#define VALUE (OUTSIDE + GUARDED + VENDOR + ABSOLUTE + BY_MACRO + FORCED)
#endif
#define HAS(name) __has_include(name)
#define MAYBE <by_name.h>
#if HAS(<wrapped.h>) || __has_include(MAYBE)
#error
#endif
"""
SHADOWS = [
    "m/guarded.h",  # beside the source
    "m/first/guarded.h",  # in an earlier folder
    "m/second/sub/guarded.h",  # beside a header whose #include a guard made a no-op
    "m/missing/vendor.h",  # in a folder that did not exist
    "m/first/cuda_fp16.h",  # before the toolkit's
    "m/computed.h",
    "m/system/optional.h",
    "m/first/wrapped.h",
    "m/first/by_name.h",
    "m/forced.h",
]
HARMLESS = ["m/system/guarded.h", "m/first/unrelated.h", "m/notes.txt"]


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_each_way_to_read_or_shadow_a_header_is_recorded(tmp_path, compiler):
    real(compiler)
    absolute = tmp_path / "absolute.h"
    files = {
        "k.cu": SOURCE.format(absolute=absolute) + KERNEL,
        "../outside.h": "#define OUTSIDE 1\n",
        "../absolute.h": "#define ABSOLUTE 1\n",
        "first/computed.h": "#define BY_MACRO 1\n",
        "first/forced.h": "#define FORCED 1\n",
        "second/guarded.h": "#ifndef GUARDED\n#define GUARDED 1\n#endif\n",
        "second/sub/again.h": '#include "guarded.h"\n',
        "second/tested.h": "",
        "system/vendor.h": "#define VENDOR 1\n",
    }
    folder = module(
        tmp_path / "m",
        files,
        include_dirs=["missing", "first", "second"],
        system_include_dirs=["system"],
        flags=["-include", "forced.h"],
    )
    cell = build_one(folder, env=SLIM if compiler == "nvrtc" else None)

    assert cell["compiler"].startswith(compiler)
    assert set(bundle_of(cell).inputs.files) == files.keys() - {"../absolute.h"} | {str(absolute)}
    assert differences(folder, cell) == []
    for name in SHADOWS + HARMLESS + ["m/first/stdlib.h"] * (compiler == "nvcc"):
        write(tmp_path, {name: ""})
        expected = [] if name in HARMLESS else [f"{name[2:]} is new, and would be included"]
        assert differences(folder, cell) == expected, name
        (tmp_path / name).unlink()
    (folder / "second/tested.h").unlink()
    assert differences(folder, cell) == ["second/tested.h is missing"]


def test_include_next_and_line_directives_hide_nothing(tmp_path):
    files = {
        "k.cu": '#line 7 "elsewhere/fake.cu"\n#include "v.h"\n' + KERNEL,
        "a/v.h": "#include_next <v.h>\n",
        "c/v.h": "#define VALUE 3\n",
    }
    folder = quick_module(tmp_path / "m", files, include_dirs=["a", "b", "c"])
    cell = build_one(folder)
    assert set(bundle_of(cell).inputs.files) == set(files)
    write(folder, {"b/v.h": "", "v.h": ""})
    assert len(differences(folder, cell)) == 2


def test_a_toolkit_and_a_cache_within_the_module_are_not_inputs(tmp_path, toolkit):
    folder = module(tmp_path, include_dirs=["."])
    assert list(bundle_of(build_one(folder)).inputs.files) == ["k.cu"]


def test_directives_in_a_raw_string_reach_the_compiler_untouched(tmp_path):
    text = '\n#include <inner.h>\n# 1 "inner.h" 1\n'
    source = f'__device__ char text[] = R"x({text})x";\n' + KERNEL.replace("VALUE", "text[*out]")
    cell = build_one(quick_module(tmp_path / "m", {"k.cu": source}))
    assert text.encode() in Path(cell["path"], "k.cubin").read_bytes()


def test_a_flag_stays_text_and_a_warning_is_kept(tmp_path, cache):
    source = "#warning careful\n__device__ char text[] = TEXT;\n" + KERNEL.replace(
        "VALUE", "text[*out]"
    )
    cell = build_one(quick_module(tmp_path / "m", {"k.cu": source}, flags=['-DTEXT="$HOME `id`"']))
    assert b"$HOME `id`" in Path(cell["path"], "k.cubin").read_bytes()
    assert f"{tmp_path}/m/k.cu:1:2: warning" in next((cache / "logs").iterdir()).read_text()


def test_variables_that_steer_a_compiler_are_cleared(scale, tmp_path, cache):
    clean = build_one(scale, "--arch", "9.0")
    shutil.rmtree(cache)
    poison = write(tmp_path / "poison", {"stdlib.h": "#error\n", "cmath": "#error\n"})
    variables = {
        "NVCC_APPEND_FLAGS": "-DOFFSET=5",
        "NVCC_PREPEND_FLAGS": "-G",
        "NVCC_CCBIN": "/bin/false",
        "PTXAS_FLAGS": "-O0",
        "INCLUDES": f"-I{poison}",
        "CPATH": poison,
        "CPLUS_INCLUDE_PATH": poison,
    }
    assert build_one(scale, "--arch", "9.0", env=variables)["digest"] == clean["digest"]


def test_an_edit_during_the_build_spoils_it_even_if_put_back(quick_scale, toolkit, cache):
    header = quick_scale / "include" / "factor.cuh"
    toolkit.before_ptxas(f"cp -p {header} keep; echo >>{header}; cp -p keep {header}")
    cell = build_one(quick_scale, "--arch", "9.0", code=1)
    assert "changed during the build: include/factor.cuh was written to" in cell["error"]
    assert not (cache / "bundles").exists()
    assert build_one(quick_scale, "--arch", "9.0")["state"] == "built"


def test_a_header_that_appears_during_the_build_spoils_it(quick_scale, toolkit):
    toolkit.before_ptxas(f"touch {quick_scale}/factor.cuh")
    assert "factor.cuh is new" in build_one(quick_scale, "--arch", "9.0", code=1)["error"]


PRIVATE_NAMES = """\
#include <cassert>
#include <cuda_fp16.h>
#include "v.h"
namespace { __device__ int count; }
static __device__ __noinline__ int next() { assert(count); return __half2int_rn(hexp(++count)); }
"""


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_bundles_are_identical_from_any_folder(tmp_path, new_cache, compiler):
    """Private symbols, __FILE__ and line tables are where nvcc itself records paths and times."""
    real(compiler)
    source = PRIVATE_NAMES + KERNEL.replace("VALUE", "next()")
    digests = set()
    for name in ("plain", "a b,c$HOME'd\"e`f\\g é"):
        files = {"s r,c/k$.cu": source, "in, c/v.h": ""}
        options = {"sources": ["s r,c/k$.cu"], "include_dirs": ["in, c"], "flags": ["-lineinfo"]}
        folder = module(tmp_path / name / "m", files, **options)
        os.utime(folder / "s r,c/k$.cu", (len(name), len(name)))
        env = {"KERNELPKG_CACHE": new_cache(tmp_path / name / "cache")} | (
            SLIM if compiler == "nvrtc" else {}
        )
        digests.add(build_one(folder, env=env)["digest"])
    assert len(digests) == 1
