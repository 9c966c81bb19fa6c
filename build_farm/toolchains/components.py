"""The optional parts of a CUDA toolkit, and the packages that supply each."""

from typing import NamedTuple

from kernelpkg.model.arch import Cuda


class Component(NamedTuple):
    """`extra` is its name in NVIDIA's `cuda-toolkit` wheel, and `conda` on conda-forge."""

    extra: str
    conda: str
    header: str
    prefixes: tuple[str, ...]  # how the names of its headers and libraries start


COMPONENTS = (
    Component("curand", "libcurand-dev", "curand.h", ("curand",)),
    Component("cublas", "libcublas-dev", "cublasLt.h", ("cublas", "nvblas")),
    Component("cusparse", "libcusparse-dev", "cusparse.h", ("cusparse",)),
    Component("cusolver", "libcusolver-dev", "cusolverDn.h", ("cusolver",)),
    Component("cufft", "libcufft-dev", "cufft.h", ("cufft", "cudalibxt")),
    Component("nvrtc", "cuda-nvrtc-dev", "nvrtc.h", ("nvrtc",)),
    Component("nvjitlink", "libnvjitlink-dev", "nvJitLink.h", ("nvJitLink",)),
    Component("nvtx", "cuda-nvtx-dev", "nvtx3/nvToolsExt.h", ("nvtx3/", "nvToolsExt")),
    Component("nvml", "cuda-nvml-dev", "nvml.h", ("nvml",)),
    Component("cupti", "cuda-cupti-dev", "cupti.h", ("cupti",)),
    Component("profiler", "cuda-profiler-api", "cuda_profiler_api.h", ("cuda_profiler_api",)),
    Component("cccl", "cuda-cccl", "nv/target", ("nv/", "cuda/", "cub/", "thrust/")),
)

_OTHERS = {
    ("tvm/", "dlpack/"): "run `pip install apache-tvm-ffi`",
    ("Python.h",): "install Python's headers, which Debian and Ubuntu keep in python3-dev",
    ("cutlass/", "cute/"): "run `pip install nvidia-cutlass`, and add its headers to include_dirs",
    (
        "c10/cuda/impl/cuda_cmake_macros.h",
    ): "this torch has no CUDA; name one that has with --torch",
    ("torch/", "ATen/", "c10/"): 'check the #include; a module that calls torch is kind = "torch"',
}


def how_to_get(name: str, cuda: Cuda, other_cpu: str | None = None) -> str | None:
    """Return a hint on how to install a missing header, or a library named as for `-l`."""
    install = f"kernelpkg toolchain install {cuda} --cpu={other_cpu}"
    if other_cpu and name.startswith("cudart"):
        return f"run `{install}`"
    for component in COMPONENTS:
        if name.startswith(component.prefixes) and other_cpu:
            return f"run `{install} --with {component.extra}`"
        if name.startswith(component.prefixes):
            return (
                f"run `pip install 'cuda-toolkit[{component.extra}]=={cuda}.*'`, "
                f"or add conda-forge's {component.conda} to the toolkit"
            )
    return next((hint for prefix, hint in _OTHERS.items() if name.startswith(prefix)), None)
