"""Every cache that `record` and `run` know. docs/adapters.md says how to add one."""

from kernelpkg.adapters import (
    cute,
    deepgemm,
    inductor,
    sglang_jit,
    tensorrt_llm,
    torch_extensions,
    triton,
    tvm_ffi,
    vllm,
)
from kernelpkg.adapters.defaults import in_home, sglang_root
from kernelpkg.adapters.flashinfer import caches as flashinfer
from kernelpkg.capture.adapter import HOST_CODE, CacheAdapter, packages

_OTHERS = (
    CacheAdapter(
        "tilelang",
        "TILELANG_CACHE_DIR",
        in_home(".tilelang/cache"),
        # Its own key leaves out nvcc and tvm-ffi, and the GPU that its autotuner measured.
        binds=(*packages("tilelang", "apache-tvm-ffi"), *HOST_CODE, "glibc", "cuda", "gpu"),
        # Not 0.1.11's frontend/, whose key leaves out the functions that a kernel calls.
        files=r"(.*/)?(kernels|autotuner|cuda-binaries)/.+",
        entry=r"(.*/)?(kernels|autotuner|cuda-binaries)/[^/]+",
        callers=("tilelang", "tvm"),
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
        files=r"(?!.*/runs/).*\.json",  # it never reads those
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
    # Not recorded. It is watched, so that a start which adds to it is not called warm.
    CacheAdapter(
        "humming",
        "HUMMING_CACHE_DIR",
        in_home(".humming/cache"),
        files="",
        markers=r".*\.(so|o|cubin)",
        placement="fixed",
    ),
)

ADAPTERS = (
    *vllm.ADAPTERS,
    *inductor.ADAPTERS,
    *triton.ADAPTERS,
    *flashinfer.ADAPTERS,
    *cute.ADAPTERS,
    deepgemm.ADAPTER,
    *tensorrt_llm.ADAPTERS,
    sglang_jit.ADAPTER,
    torch_extensions.ADAPTER,
    tvm_ffi.ADAPTER,
    *_OTHERS,
)
