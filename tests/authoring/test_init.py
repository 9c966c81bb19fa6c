"""`kernelpkg init` writes what was compiled, or leaves a kernel out and says why."""

import re
import tomllib

import pytest

from build_farm.plan.guess import code_of, kernel_names, templates_in
from tests.farm.kit import SLIM, build_one, real, write
from tests.support.program import kernelpkg

SOURCE = """
#include <cstdint>
#include <cuda_fp16.h>
struct Scale { float value; };
struct View { const __half* data; int64_t shape[2]; float4 tint; };
struct Flags { unsigned on : 1; };
struct Tag {};
union Either { int i; float f; };
#define DEFINE(name, T) extern "C" __global__ void name(T* out, T value) {}
DEFINE(by_macro, __half)
extern "C" {
__global__ void small(int8_t zero, uint8_t bits, short s, uint16_t u, bool on) {}
__global__ void structs(Scale scale, View view, float2 pair) {}
__global__ void raw(void* a, char* b, int4* c, float** d, View* e) {}
__global__ void either(Either e) {}
__global__ void flags(Flags f) {}
__global__ void tag(Tag t) {}
}
namespace ns {
template <class T, int N> __global__ void gemm(T* out) {}
template __global__ void gemm<__half, 64>(__half*);
template __global__ void gemm<float, 64>(float*);
template <class T> __global__ void __launch_bounds__(32) unused(T* out) {}
template <class... T> __global__ void pack(T... items) {}
__global__ void plain(double x) {}
}
__global__ void twin(int n) {}
__global__ void twin(float x) {}
namespace cuda { __global__ void own(int n) {} }
template <int N> struct Vec { float v[N]; };
template <int N> __global__ void shifted(Vec<(N >> 1)> v) {}
template __global__ void shifted<4>(Vec<2>);
struct Virtual { virtual __device__ void f() {} };
__global__ void virtuals(Virtual v) {}
namespace mine {
struct half_t { short fixed; };
template <class T, bool Owns> struct Array { T* data; };
}
__global__ void namesakes(mine::half_t h, mine::Array<float, false> a) {}
#if 0
template <class T> __global__ void dead(T* out) {}
#endif
"""
EXPECTED = {
    "by_macro": "out: ptr[f16], value: f16",
    "small": "zero: i8, bits: u8, s: i16, u: u16, on: bool",
    "structs": "scale: {value: f32}, view: {data: ptr[f16], shape: i64[2], "
    "tint: {x: f32, y: f32, z: f32, w: f32} align 16}, pair: {x: f32, y: f32}",
    "raw": "a: ptr, b: ptr, c: ptr, d: ptr, e: ptr",
    "gemm_f16_64": "ns::gemm<__half, 64> out: ptr[f16]",
    "gemm_f32_64": "ns::gemm<float, 64> out: ptr[f32]",
    "mine": "ns::pack<int, float> items: i32, items_1: f32",
    "plain": "ns::plain x: f64",
    "own": "cuda::own n: i32",
    "shifted_4": "shifted<4> v: {v: f32[2]}",
    "namesakes": "namesakes h: {fixed: i16}, a: {data: ptr[f32]}",
    "twin_1": "static_cast<void (*)(float)>(twin) x: f32",
    "twin_2": "static_cast<void (*)(int)>(twin) n: i32",
}
TVM_FFI = """
#include <tvm/ffi/c_api.h>
extern "C" int __tvm_ffi_nothing(void*, const TVMFFIAny*, int, TVMFFIAny*) { return 0; }
"""
KERNEL = 'extern "C" __global__ void k(int* out) {}\n'


def init(folder, files, *arguments, **options):
    """Return the manifest for the first of `files`, and what `init` said."""
    said = kernelpkg("init", write(folder, files) / next(iter(files)), *arguments, **options).stderr
    path = folder / "module.toml"
    return tomllib.loads(path.read_text()) if path.exists() else None, said


def summary(manifest):
    return {
        name: f"{kernel.get('function', '')} {', '.join(kernel['params'])}".strip()
        for name, kernel in manifest["kernels"].items()
    }


@pytest.mark.parametrize("compiler", [pytest.param("nvcc", marks=pytest.mark.slow), "nvrtc"])
def test_each_kernel_is_declared_as_it_is_or_left_out(tmp_path, compiler):
    real(compiler)
    env = SLIM if compiler == "nvrtc" else None
    manifest, said = init(tmp_path, {"k.cu": SOURCE}, "--kernel=mine=ns::pack<int, float>", env=env)
    assert summary(manifest) == EXPECTED
    left_out = dict(re.findall(r"the kernel (\w+) is left out: (.*)", said))
    reasons = {"either": "union", "flags": "bit field", "tag": "empty", "unused": "--kernel"}
    reasons["virtuals"] = "virtual"
    assert left_out.keys() == reasons.keys()
    assert all(word in left_out[name] for name, word in reasons.items())
    assert build_one(tmp_path, env=env)["compiled"] == 0


@pytest.mark.slow
def test_layouts_and_numbers_that_a_manifest_lacks_are_left_out(tmp_path):
    source = """
    #include <cuda.h>
    #include <cuda_fp8.h>
    struct Packed { char a; int b; } __attribute__((packed));
    struct Late { int n; CUtensorMap map; };
    extern "C" {
    __global__ void packed(Packed p) {}
    __global__ void wide(__int128 n) {}
    __global__ void tiny(__nv_fp8_e4m3 x) {}
    __global__ void k(const __grid_constant__ CUtensorMap map, Late late, __nv_fp8_e5m2* q) {}
    }
    template <class T> __global__ void apply(int) {}
    struct Gone;
    template __global__ void apply<Gone>(int);
    #define Gone 0
    """
    manifest, said = init(tmp_path, {"k.cu": source}, "--arch=9.0")
    aligned = " align 128" * (real().cuda.major > 12)
    assert summary(manifest) == {
        "k": f"map: tensor_map, late: {{n: i32, map: tensor_map{aligned}}}, q: ptr[e5m2]"
    }
    assert len(re.findall("is left out", said)) == 4
    build_one(tmp_path)


@pytest.mark.slow
def test_several_sources_make_one_module(tmp_path):
    files = {"a.cu": KERNEL, "more/b.cu": "namespace ns { __global__ void k(float x) {} }"}
    manifest, _ = init(tmp_path, files, tmp_path / "more/b.cu")
    assert summary(manifest) == {"k": "out: ptr[i32]", "ns_k": "ns::k x: f32"}
    assert manifest["kernels"]["ns_k"]["source"] == "more/b.cu"
    build_one(tmp_path)


def test_kernels_that_share_a_name_are_told_apart_or_left_out(tmp_path):
    real("nvrtc")
    shared = KERNEL + "static __global__ void own(int n) {}\n"
    shared += "template <class T> __global__ void t(T x) {}\n"
    files = {
        "a.cu": shared + 'extern "C" __global__ void mine() {}',
        "b.cu": shared + "template __global__ void t<int>(int);\n"
        "namespace q { __global__ void w() {} namespace { __global__ void w() {} } }",
    }
    manifest, said = init(tmp_path, files, tmp_path / "b.cu", "--kernel=mine=t<int>", env=SLIM)
    assert {n: f"{k['source']} {k['function']}" for n, k in manifest["kernels"].items()} == {
        "k_1": "a.cu k",
        "k_2": "b.cu k",
        "own_1": "a.cu own",
        "own_2": "b.cu own",
        "mine": "a.cu t<int>",
        "mine_1": "a.cu mine",
        "t_i32": "b.cu t<int>",
        "w_1": "b.cu static_cast<void (*)()>(q::w)",
    }
    assert "q::w is left out" in said
    build_one(tmp_path, env=SLIM)


@pytest.mark.slow
def test_a_kernel_that_cannot_be_described_spoils_no_other(tmp_path):
    source = """
    struct Big { float v[100]; };
    namespace ns { extern "C" __global__ void nameless(const __grid_constant__ Big unused) {} }
    __global__ void k(const __grid_constant__ Big unused) {}
    """
    manifest, _ = init(tmp_path, {"k.cu": source})
    assert summary(manifest)["k"] == "k unused: {v: f32[100]}"


def test_nvrtc_reads_a_source_from_windows_with_both_kinds_of_cstdint(tmp_path):
    real("nvrtc")
    source = "\ufeff#include <cstdint>\n#include <cuda/std/cstdint>\n"
    source += 'extern "C" __global__ void k(int64_t* out) { *out = INT64_MAX - INT_MAX; }\n'
    manifest, _ = init(tmp_path, {"k.cu": source.replace("\n", "\r\n")}, env=SLIM)
    assert summary(manifest) == {"k": "out: ptr[i64]"}


@pytest.mark.parametrize(
    "files",
    [
        {"a.cu": '#include "host.h"\n' + KERNEL, "include/host.h": TVM_FFI},
        pytest.param({"a.cc": TVM_FFI}, marks=pytest.mark.slow),
    ],
)
def test_host_code_for_tvm_ffi_is_a_library(tmp_path, files):
    pytest.importorskip("tvm_ffi")
    manifest, _ = init(tmp_path, files, "-DN=1")
    assert manifest["kind"] == "library" and "kernels" not in manifest
    assert manifest["flags" if "a.cu" in files else "cxx_flags"] == ["-DN=1"]


@pytest.mark.slow
def test_host_code_that_is_turned_off_leaves_a_cubin(tmp_path):
    manifest, _ = init(tmp_path, {"a.cu": f"#ifdef WITH_HOST\n{TVM_FFI}\n#endif\n{KERNEL}"})
    assert summary(manifest) == {"k": "out: ptr[i32]"}


def test_a_cubin_with_host_code_is_not_told_to_install_what_is_there(scale):
    pytest.importorskip("tvm_ffi")
    (scale / "scale.cu").write_text(TVM_FFI)
    assert build_one(scale, "--arch=9.0", code=1)["hint"].startswith('set kind = "library"')


def test_names_are_as_short_as_tells_them_apart():
    functions = dict(enumerate(["a::f", "b::f", "g<ns::Tile<8>, true>", "h", "k"]))
    assert list(kernel_names(functions, ["k"]).values()) == [
        "a_f",
        "b_f",
        "g_Tile_8_true",
        "h",
        "k_1",
    ]


def test_templates_are_found_behind_their_attributes():
    text = """
    // template <class T> __global__ void comment();
    template <class T> __device__ T helper(T x) { return x; }
    template <int N = (1 > 0)> __launch_bounds__(f(N), 2) static __global__ void first() {}
    template <class T>
    __global__ void __cluster_dims__(2, 1, 1) second(T* x);
    __global__ void plain() {}
    #if 0  // as it was
    #ifdef A
    #else
    #endif
    template <class T> __global__ void dead();
    #else
    template <class T> __global__ void third();
    #endif
    """
    assert templates_in(code_of(text)) == ["first", "second", "third"]
