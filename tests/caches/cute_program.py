"""Compiles one real CuTe kernel, or loads it, with a tool's own cache code. It needs no GPU.

cute_program.py quack|sglang|sglang-attention|flash-attn|vllm|flashinfer|direct
"""

import importlib
import importlib.util
import sys
import types

import cutlass
from cutlass import cute


@cute.kernel
def fill(out: cute.Tensor):
    out[cute.arch.thread_idx()[0]] = 1.0


@cute.jit
def launch(out: cute.Tensor):
    fill(out).launch(grid=[1, 1, 1], block=[32, 1, 1])


def compile_kernel():
    print("compiling")
    out = cute.runtime.make_fake_compact_tensor(cutlass.Float32, (32,))
    return cute.compile(launch, out, options="--enable-tvm-ffi")


def import_alone(name):
    """Import a module, and not the packages above it, which need a GPU or a whole engine."""
    top, *below = name.split(".")[:-1]
    (folder,) = importlib.util.find_spec(top).submodule_search_locations
    for depth in range(len(below) + 1):
        package = types.ModuleType(".".join([top, *below[:depth]]))
        package.__path__ = ["/".join([folder, *below[:depth]])]
        sys.modules[package.__name__] = package
    return importlib.import_module(name)


def through(module):
    cache = module.get_jit_cache("fill")
    if ("fill", 32) not in cache:
        cache["fill", 32] = compile_kernel()
    return cache["fill", 32]


match sys.argv[1]:
    case "quack":
        from quack.softmax import Softmax

        kernel = Softmax.compile(cutlass.Float32, cutlass.Float32, 256)
        print("compiling" * Softmax.compile.cache_info().misses)
    case "sglang":
        kernel = through(importlib.import_module("sglang.kernels.jit.cute_aot_cache"))
    case "sglang-attention":
        kernel = through(import_alone("sglang.kernels.ops.attention.flash_attn.cute.cache_utils"))
    case "flash-attn":
        kernel = through(importlib.import_module("flash_attn.cute.cache_utils"))
    case "vllm":
        kernel = through(import_alone("vllm.vllm_flash_attn.cute.cache_utils"))
    case "flashinfer":
        from flashinfer.jit.cute_dsl_core import build_and_load_cute_dsl_kernel

        kernel = build_and_load_cute_dsl_kernel("fill", "fill_32", compile_kernel, [__file__])
    case "direct":
        kernel = compile_kernel()
assert callable(kernel)
