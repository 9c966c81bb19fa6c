"""Real signatures: templates, namespaces, small numbers, structs and typed pointers."""

from pathlib import Path

import pytest

from build_farm.compile.cxx_types import CxxType
from build_farm.compile.signatures import Compiled, place_kernels
from build_farm.compile.unit_cache import UnitCache
from kernelpkg import get
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import BuildError
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.settings import load_settings
from kernelpkg.sources.local import load_sources
from tests.farm.kit import SLIM, build_one, bundle_of, module, quick_module, real
from tests.support.program import kernelpkg

PRELUDE = """
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifdef __CUDACC_RTC__
struct alignas(128) CUtensorMap_st { unsigned long long opaque[16]; };  // as CUTLASS has it
using CUtensorMap = CUtensorMap_st;
#else
#include <cuda.h>
#endif
namespace cutlass {
struct half_t { unsigned short storage; };
template <class T, int N, bool Wide = false> struct Array { unsigned storage[N / 2]; };
}
struct View { float* data; int n; };
struct Shape { int m, n; };
class Derived : View { static int count; __half h; long strides[2]; };
struct Spaced { char a; alignas(16) int b; };
struct Maps { CUtensorMap map; int n; };
struct Bits { unsigned a : 3, b : 9; float c; };
struct Empty {};
union Either { int i; float f; };
enum class Mode : unsigned char { fast };
"""
# By C++ type: the declarations that mean it, and some that mean something else.
TYPES = {
    "signed char": (["i8"], ["u8", "i16"]),
    "unsigned short": (["u16"], ["i16", "f16", "bf16"]),
    "__half": (["f16"], ["bf16", "i16", "u16"]),
    "__nv_bfloat16": (["bf16"], ["f16", "u16"]),
    "cutlass::half_t": (["f16"], ["bf16", "u16"]),
    "cutlass::Array<cutlass::half_t, 4>": (["f16[4]"], ["u32[2]"]),
    "__nv_bfloat162": (["{x: bf16, y: bf16}", "bf16[2]"], ["f16[2]", "{x: u32}"]),
    "bool": (["bool"], ["u8", "i8"]),
    "Mode": (["u8", "i8"], ["bool", "u16"]),
    "const __nv_bfloat16* __restrict__": (["ptr[bf16]"], ["ptr[f16]", "ptr[u16]", "{a: i64}"]),
    "unsigned*": (["ptr[u32]"], ["ptr[i32]", "ptr[f32]"]),
    "float4*": (["ptr[f32]"], ["ptr[f16]"]),
    "void*": (["ptr[e4m3]"], ["f64[1]"]),
    "float**": ([], ["ptr[f32]"]),
    "View*": ([], ["ptr[f32]", "ptr[i32]"]),
    "long": (["{value: i64}"], ["ptr[i64]"]),
    "View": (
        ["{data: ptr[f32], n: i32}", "{p: ptr, count: u32, padding: i32}"],
        ["{data: ptr[f16], n: i32}", "{data: ptr}", "{data: ptr, n: i64}", "{n: i32, data: ptr}"],
    ),
    "Shape": (["{m: i32, n: i32}", "i32[2]"], ["{n: i32, m: i32}", "{m: i32, n: f32}", "i32[3]"]),
    "Derived": (
        ["{data: ptr, n: i32, pad: i32, h: f16, strides: i64[2]}"],
        ["{data: ptr, n: i32, pad: i32, h: bf16, strides: i64[2]}"],
    ),
    "Spaced": (["{a: i8, b: i32 align 16}"], ["{a: i8, b: i32}", "{a: i8, b: i32} align 32"]),
    "float2": (["{x: f32, y: f32}", "f32[2] align 8"], ["{y: f32, x: f32}", "{xy: f64}"]),
    "const __grid_constant__ CUtensorMap": (["tensor_map"], ["u64[16]"]),
    "CUtensorMap*": ([], ["tensor_map", "ptr[u64]"]),
    "Maps": (["{map: tensor_map, n: i32} align 128"], ["{n: i32, map: tensor_map} align 128"]),
    "Bits": (["{ab: u16, c: f32}", "{ab: u32, c: f32}"], ["{ab: u8, c: f32}", "f32[2]"]),
    "Either": (["{i: i32}", "{f: f32}"], ["f16[2]"]),
    "Empty": (["u8"], ["u16"]),
}
TEMPLATES = """
#define TILE 128
namespace ns {
template <class T, int N> __global__ void fill(T* out, T value) { out[N] = value; }
__global__ void plain(short* out) { *out = 1; }
namespace { __global__ void hidden(short* out) { *out = 2; } }
}
__global__ void twin(short*) {}
__global__ void twin(float*) {}
extern "C" __global__ void k(int* out) { *out = 3; }
"""
FUNCTIONS = {
    "wide": ("ns::fill<float, TILE>", "out: ptr[f32], value: f32", "_ZN2ns4fillIfLi128EEEvPT_S1_"),
    "narrow": ("ns::fill<short, 2>", "out: ptr[i16], value: i16", "_ZN2ns4fillIsLi2EEEvPT_S1_"),
    "plain": ("ns::plain", "out: ptr", "_ZN2ns5plainEPs"),
    "hidden": ("ns::hidden", "out: ptr", "6hiddenEPs"),
    "twin": ("static_cast<void (*)(float*)>(twin)", "out: ptr[f32]", "_Z4twinPf"),
    "renamed": ("k", "out: ptr[i32]", "k"),
}


@pytest.fixture(params=["nvcc", "nvrtc"])
def env(request):
    real(request.param)
    return SLIM if request.param == "nvrtc" else None


def with_functions(folder, make=quick_module):
    kernels = {name: {"function": f, "params": p} for name, (f, p, _) in FUNCTIONS.items()}
    return make(folder, {"k.cu": TEMPLATES}, kernels=kernels | {"k": {"params": "out: ptr"}})


# From sm_100 on, another back end writes the PTX.
@pytest.mark.parametrize("arch", ["9.0", pytest.param("10.0", marks=pytest.mark.slow)])
def test_a_declaration_passes_only_if_it_means_what_was_compiled(tmp_path, cache, env, arch):
    lines = (f'extern "C" __global__ void k{n}(short, {t} p) {{}}\n' for n, t in enumerate(TYPES))
    files = {"k.cu": PRELUDE + "".join(lines)}
    folder = module(tmp_path / "m", files, kernels={"k0": {"params": "a: i16, p: i8"}})
    build_one(folder, "--arch", arch, env=env)
    (saved,) = cache.glob("units/*.code")
    code = UnitCache(Cache(load_settings())).code(saved.stem, load_sources(folder / "module.toml"))

    def passes(number, declared):
        kernels = {f"k{number}": {"params": ["a: i16", f"p: {declared}"]}}
        table = {"name": "m", "version": "1", "sources": "k.cu", "kernels": kernels}
        try:
            return bool(place_kernels(parse_manifest(table), {"k.cubin": code.kernels}))
        except BuildError as error:
            assert "is declared with" in error.message
            return False

    passed = {
        cxx: [declared for declared in (*right, *wrong) if passes(number, declared)]
        for number, (cxx, (right, wrong)) in enumerate(TYPES.items())
    }
    assert passed == {cxx: right for cxx, (right, _) in TYPES.items()}


def test_functions_are_instantiated_under_the_authors_names(tmp_path, env):
    cell = build_one(with_functions(tmp_path / "m"), env=env)
    kernels, image = bundle_of(cell).kernels, Path(cell["path"], "k.cubin").read_bytes()
    for name, (_, _, symbol) in FUNCTIONS.items():
        assert kernels[name].symbol.endswith(symbol)
        assert f"\0.text.{kernels[name].symbol}\0".encode() in image
    assert kernels["k"].symbol == "" and b"kernelpkg_function" not in image


@pytest.mark.slow
def test_functions_give_the_same_bundle_in_any_folder(tmp_path, env):
    cells = [
        build_one(with_functions(top / "m"), env=(env or {}) | {"KERNELPKG_CACHE": top / "cache"})
        for top in (tmp_path / "one", tmp_path / "another")
    ]
    assert cells[0]["digest"] == cells[1]["digest"]


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("ns::fil<float, 1>", "correct the function of [kernels.f]"),
        pytest.param("twin", "correct the function of [kernels.f]", marks=pytest.mark.slow),
        pytest.param("ns::fill<float, 1>", "f(out: ptr[f32], value: f32)", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_function_is_named(tmp_path, env, function, said):
    kernels = {"f": {"function": function, "params": "out: ptr[f16], value: f32"}}
    folder = quick_module(tmp_path / "m", {"k.cu": TEMPLATES}, kernels=kernels)
    assert said in kernelpkg("build", folder, env=env, code=1).stderr


@pytest.mark.slow
def test_each_function_comes_from_the_source_that_it_names(tmp_path):
    files = {"a.cu": "", "b.cu": TEMPLATES}
    kernel = {"function": "ns::plain", "params": "out: ptr"}
    folder = quick_module(tmp_path / "m", files, sources=list(files), kernels={"f": kernel})
    assert "names none of them" in build_one(folder, code=1)["error"]
    quick_module(folder, files, sources=list(files), kernels={"f": kernel | {"source": "./b.cu"}})
    assert bundle_of(build_one(folder)).kernels["f"].file == "b.cubin"


def test_a_small_struct_that_is_declared_as_a_number_builds_with_a_warning(tmp_path, env):
    source = 'struct S { float v; };\nextern "C" __global__ void k(S s, signed char c) {}'
    folder = quick_module(
        tmp_path / "m", {"k.cu": source}, kernels={"k": {"params": "s: i32, c: bool"}}
    )
    assert "compiled as k(s: {v: f32}, c: i8)" in kernelpkg("build", folder, env=env).stderr


def test_nvrtc_tells_a_count_from_a_pointer(tmp_path):
    real("nvrtc")
    source = 'extern "C" __global__ void k(long* out, long n) { *out = n; }'
    folder = module(tmp_path / "m", {"k.cu": source}, kernels={"k": {"params": "out: ptr, n: ptr"}})
    assert "compiled as k(out: ptr[i64], n: i64)" in kernelpkg("build", folder, env=SLIM).stderr


def test_parameters_may_be_renamed_but_not_swapped():
    compiled = Compiled(["i16"] * 2, [CxxType("i16", 2, "short", name=name) for name in "mn"])

    def place(params):
        table = {"name": "m", "version": "1", "sources": "k.cu"}
        manifest = parse_manifest(table | {"kernels": {"k": {"params": params}}})
        return place_kernels(manifest, {"k.cubin": {"k": compiled}})

    assert place("n: i16, k: i16")
    with pytest.raises(BuildError, match="n in the place of m"):
        place("n: i16, m: i16")


@pytest.mark.gpu
def test_the_driver_finds_each_function_by_its_symbol(tmp_path, env):
    import torch

    folder = with_functions(tmp_path / "m", module)
    build_one(folder, env=env)
    kernels = get(folder).kernels
    wide = torch.zeros(129, device="cuda")
    narrow = torch.zeros(3, dtype=torch.int16, device="cuda")
    kernels.wide[1, 1](wide, 1.5)
    kernels.narrow[1, 1](narrow, -7)
    kernels.plain[1, 1](narrow)
    kernels.hidden[1, 1](narrow[1:])
    assert (wide[128].item(), narrow.tolist()) == (1.5, [1, 2, -7])
