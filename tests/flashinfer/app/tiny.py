"""Modules that FlashInfer generates as it does its own, and that build in a second or two."""

from flashinfer.jit import env, fused_moe, gen_jit_spec
from flashinfer.jit.utils import write_if_different

SOURCE = """
#include <tvm/ffi/c_api.h>
#include "config.inc"
#ifndef PATCH
#define PATCH 0
#endif
__global__ void fill(int* out) { *out = BASE; }
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt;
  out->v_int64 = BASE + PATCH;
  return 0;
}
"""


def generate(name, config, **options):
    folder = env.FLASHINFER_GEN_SRC_DIR / name
    write_if_different(folder / "config.inc", config)
    write_if_different(folder / "tiny.cu", SOURCE)
    return gen_jit_spec(name, [folder / "tiny.cu"], **options)


def gen_tiny_module():
    """Answers 42, and reads one of FlashInfer's headers."""
    return generate("tiny", "#include <flashinfer/fp4_layout.cuh>\n#define BASE 42\n")


def gen_bystander_module():
    """Answers 7, and reads none."""
    return generate("bystander", "#define BASE 7\n")


def gen_module_by_cpu():
    """Answers 42, and has the flags that FlashInfer's fused MoE takes on this CPU."""
    flags = fused_moe._manifest_host_compile_flags()
    return generate("by_cpu", "#define BASE 42\n", extra_cuda_cflags=flags)


def answer(generator=gen_tiny_module):
    return generator().build_and_load().answer()


EMBEDDING = """
#include <tvm/ffi/c_api.h>
extern "C" const char __tvm_ffi__cubin_blob[], __tvm_ffi__cubin_blob_end[];
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_answer(void*, const TVMFFIAny*, int, TVMFFIAny* out) {
  out->type_index = kTVMFFIInt;
  out->v_int64 = __tvm_ffi__cubin_blob_end - __tvm_ffi__cubin_blob;
  return 0;
}
"""


def gen_embedding_module(make):
    """Answers the size of the cubin that it embeds. `make()` returns that cubin's path."""
    write_if_different(source := env.FLASHINFER_GEN_SRC_DIR / "embedding/embedding.cu", EMBEDDING)
    return gen_jit_spec("embedding", [source], embedded_cubin_factory=lambda _: {"blob": make()})
