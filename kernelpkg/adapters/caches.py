"""Every cache that `record` and `run` know. docs/adapters.md says how to add one."""

import os
from functools import partial

from kernelpkg.adapters import inductor, sglang_jit, torch_extensions, triton, tvm_ffi, vllm
from kernelpkg.adapters.defaults import in_home, in_temp, sglang_root
from kernelpkg.adapters.flashinfer import caches as flashinfer
from kernelpkg.capture.adapter import (
    ENGINES_WITH_DEFAULTS,
    FOLDERS,
    HOST_CODE,
    CacheAdapter,
    packages,
)
from kernelpkg.host.facts import package_folder

_SGLANG_KERNELS = ("sgl-kernel", "sglang-kernel")


def _deepgemm_default() -> str:
    """Return DeepGEMM's own folder, which moved when it took up the library deep_jit."""
    if os.path.isdir(f"{package_folder('deep_gemm')}/include/deep_jit"):
        return os.environ.get("DJ_JIT_CACHE_DIR") or "~/.dj"
    return "~/.deep_gemm"


_OTHERS = (
    CacheAdapter(
        "deepgemm",
        "DG_JIT_CACHE_DIR",
        _deepgemm_default,
        separator=":",
        binds=(*packages("deep-gemm", "sgl-deep-gemm", "vllm", *_SGLANG_KERNELS), "cuda"),
        dotfile=".committed",  # without it, recent releases compile the entry again
        entry=FOLDERS,
        chosen_by=("vllm", *ENGINES_WITH_DEFAULTS),
    ),
    CacheAdapter(
        "tilelang",
        "TILELANG_CACHE_DIR",
        in_home(".tilelang/cache"),
        # Its own key leaves out nvcc and tvm-ffi, and the GPU that its autotuner measured.
        binds=(*packages("tilelang", "apache-tvm-ffi"), *HOST_CODE, "glibc", "cuda", "gpu"),
        files=r"(.*/)?(kernels|autotuner|cuda-binaries)/.+",
        entry=r"(.*/)?(kernels|autotuner|cuda-binaries)/[^/]+",
        callers=("tilelang", "tvm"),
    ),
    CacheAdapter(
        "cute-dsl",
        "CUTE_DSL_CACHE_DIR",
        in_temp("{user}/cutlass_python_cache"),
        binds=(*flashinfer.CUTE, *HOST_CODE),
    ),
    # What the driver compiles from PTX. It files each entry under its own version.
    CacheAdapter(
        "cuda-driver",
        "CUDA_CACHE_PATH",
        in_home(".nv/ComputeCache"),
        files=r"[0-9a-f]/[0-9a-f]/[0-9a-f]+",
    ),
    CacheAdapter(
        "sglang-autotune",
        "SGLANG_CACHE_DIR",
        sglang_root,
        within="flashinfer/autotune",
        binds=(*packages("sglang"), *flashinfer.TUNED),
        verb="tuned",
        files=r".*\.json",
        rewrites=True,
        chosen_by=(),
    ),
    CacheAdapter(
        "kernelpkg-tuning",
        "KERNELPKG_TUNING_FOLDER",  # each record is filed under the bundle that was tuned
        lambda: "/dev/null",
        verb="tuned",
        files=r".*\.json",
        markers=r".*\.measured",
        placement="private",
    ),
)

# These are not recorded. They are watched, so that a start which adds to one is not called warm.
_watched = partial(CacheAdapter, files="", markers=r".*\.(so|o|cubin)", placement="fixed")
_WATCHED = (
    _watched("quack", "QUACK_CACHE_DIR", in_temp("{user}/quack_cache")),
    _watched(
        "flash-attention-cute",
        "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR",
        in_temp("{user}/flash_attention_cute_dsl_cache"),
    ),
    _watched("sglang-cute", "SGLANG_CACHE_DIR", sglang_root, within="cute_aot"),
    _watched("sglang-cute-aot", "SGLANG_CUTE_AOT_CACHE_DIR", lambda: "/dev/null"),
)

ADAPTERS = (
    *vllm.ADAPTERS,
    *inductor.ADAPTERS,
    *triton.ADAPTERS,
    *flashinfer.ADAPTERS,
    sglang_jit.ADAPTER,
    torch_extensions.ADAPTER,
    tvm_ffi.ADAPTER,
    *_OTHERS,
    *_WATCHED,
)
