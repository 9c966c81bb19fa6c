"""What was compiled is checked against what was declared."""

import tomllib

import pytest

from build_farm.compile.signatures import Compiled, place_kernels
from build_farm.compile.targets import arch_for, resolve_arch
from kernelpkg.errors import BuildError, InputError
from kernelpkg.model.arch import parse_arch, parse_archs
from kernelpkg.model.bundle import Kernel
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.signature import parse_param
from tests.farm.kit import KERNEL, SLIM, build_one, bundle_of, module, quick_module, real, write
from tests.support.program import kernelpkg

EVERY_TYPE = """\
#include <cstdint>
using Index = int64_t;
template <class, int> struct Tile;
extern "C" __global__ void every(const float* __restrict__ x, Tile<int, 2>* unused, int a,
    unsigned b, Index c, size_t d, /* (scale) */ float e, double f, bool g, int) {}
extern "C" __global__ void none() {}
"""


def test_init_writes_the_signatures_that_were_compiled(tmp_path):
    folder = write(
        tmp_path / "m", {"my ops.cu": '#include "all.h"\n' + EVERY_TYPE, "include/all.h": ""}
    )
    kernelpkg("init", folder / "my ops.cu")
    manifest = tomllib.loads((folder / "module.toml").read_text())
    assert ", ".join(manifest["kernels"].pop("every")["params"]) == (
        "x: ptr[f32], unused: ptr, a: i32, b: u32, c: i64, d: u64, e: f32, f: f64, g: bool, "
        "arg9: i32"
    )
    assert manifest["kernels"] == {"none": {"params": []}}
    cell = build_one(folder)
    assert (cell["name"], cell["state"], cell["compiled"]) == ("my_ops", "built", 0)
    assert "exists already" in kernelpkg("init", folder / "my ops.cu", code=1).stderr


@pytest.mark.parametrize("compiler", ["nvcc", "nvrtc"])
def test_a_wrong_signature_is_shown_beside_the_true_one(tmp_path, compiler):
    real(compiler)
    folder = module(tmp_path / "m", kernels={"k": {"params": ["out: i64"]}})
    error = build_one(folder, code=1, env=SLIM if compiler == "nvrtc" else None)["error"]
    assert "declared: k(out: i64)" in error and "compiled: k(ptr)" in error


def declaring(**kernels):
    return Manifest("m", "1", ("k.cu",), kernels=kernels)


@pytest.mark.parametrize(
    ("declared", "compiled", "said"),
    [
        ("a: i32", ["i32", "i32"], "1 parameters, and was compiled with 2"),
        ("a: i32", ["f32"], "a: i32, and was compiled with f32"),
        ("a: i32", ["i64"], "a: i32, and was compiled with i64"),
        ("a: ptr", ["u64"], "a: ptr, and was compiled with u64"),
        ("a: f64", ["i64 or ptr"], "a: f64, and was compiled with i64 or ptr"),
        ("a: i32", ["u32"], None),
        ("a: ptr", ["i64 or ptr"], None),
    ],
)
def test_sizes_and_classes_must_agree(declared, compiled, said):
    arguments = declaring(k=(parse_param(declared),)), {"k.cubin": {"k": Compiled(compiled)}}
    if said is None:
        assert place_kernels(*arguments) == {"k": Kernel("k.cubin", (parse_param(declared),))}
    else:
        with pytest.raises(BuildError, match=said):
            place_kernels(*arguments)


@pytest.mark.parametrize(("symbol", "hint"), [("_Z5scalePf", 'extern "C"'), ("scales", "'scales'")])
def test_a_kernel_that_was_not_compiled_gets_a_hint(symbol, hint):
    with pytest.raises(BuildError, match=hint):
        place_kernels(declaring(scale=()), {"k.cubin": {symbol: Compiled([])}})


def test_each_kernel_is_found_in_the_cubin_of_its_source(tmp_path):
    files = {"a/k.cu": KERNEL, "b/k.cu": KERNEL.replace("k(", "other(")}
    kernels = {name: {"params": ["out: ptr"]} for name in ("k", "other")}
    options = {"flags": ["-DVALUE=1"], "source_flags": {"b/k.cu": ["-DVALUE=2"]}}
    folder = module(tmp_path / "m", files, sources=list(files), kernels=kernels, **options)
    bundle = bundle_of(build_one(folder))
    assert {kernel.file for kernel in bundle.kernels.values()} == set(bundle.files)
    assert len(bundle.files) == 2


def test_a_gencode_that_contradicts_the_target_is_refused(tmp_path, toolkit):
    folder = module(tmp_path / "m", flags=["-gencode", "arch=compute_80,code=sm_80"])
    assert "sm_80, which contradicts the target sm_90" in build_one(folder, code=1)["error"]
    assert toolkit.compiles == 0


def test_a_cubin_of_another_arch_is_refused(tmp_path, toolkit):
    toolkit.before_ptxas('set -- "$@" -arch=sm_86')
    cell = build_one(quick_module(tmp_path / "m"), "--arch", "8.0", code=1)
    assert "was compiled for sm_86" in cell["error"]


def manifest(flags="", kind="cubin", archs="", generated=False):
    fields = {"flags": tuple(flags.split()), "archs": parse_archs([archs]), "generated": generated}
    return Manifest("m", "1", ("k.cu",), kind, **fields)


@pytest.mark.parametrize(
    ("module", "gpu", "target"),
    [
        (manifest(), "9.0", "9.0"),
        (manifest(archs="8.0 9.0a"), "9.0", "9.0a"),
        (manifest(archs="8.0"), "8.6", "8.6"),
        (manifest(archs="10.0f"), "10.3", "10.0f"),
        (manifest(archs="10.0a"), "10.3", "10.3"),
        (manifest(archs="10.0f"), "10.0a", "10.0a"),
        (manifest("-arch=sm_90a"), "9.0", "9.0a"),
        (manifest("-gencode=arch=compute_90a,code=sm_90a", "library"), "9.0", "9.0a"),
        (manifest("", "library", "12.0f", generated=True), "12.1", "12.0f"),
    ],
)
def test_the_target_for_a_host(module, gpu, target):
    assert resolve_arch(module, arch_for(module, parse_arch(gpu))) == parse_arch(target)


@pytest.mark.parametrize(
    ("module", "arch", "said"),
    [
        (manifest("-arch=sm_90a"), "9.0", "contradicts"),
        (manifest("-gencode=arch=compute_100a,code=sm_100a", "library"), "10.0f", "contradicts"),
        (manifest("", "library", "9.0a", generated=True), "8.0", "written for sm_90a"),
        (manifest("-arch=compute_80 -code=sm_90", "library"), "8.0", "contradicts"),
        (manifest("-arch=native"), "9.0", "does not name one target"),
        (manifest("-Xcompiler -O2,-march=native", "library"), "9.0", "depends on the machine"),
        (manifest("-Xcompiler=-march=native", "library"), "9.0", "depends on the machine"),
        (manifest("-ccbin clang++"), "9.0", "replaces a part of the toolchain"),
        (manifest("-MMD"), "9.0", "chooses the compiler's output"),
        (manifest("-rdc=true"), "9.0", "relocatable"),
    ],
)
def test_flags_that_would_make_the_record_untrue_are_refused(module, arch, said):
    with pytest.raises(InputError, match=said):
        resolve_arch(module, parse_arch(arch))


def test_an_overload_does_not_lend_the_kernel_its_types(scale):
    with (scale / "scale.cu").open("a") as source:
        source.write("template <class T> __global__ void scale(const T*, T*, T) {}\n")
        source.write("template __global__ void scale<float>(const float*, float*, float);\n")
    assert build_one(scale, "--arch", "9.0")["state"] == "built"
