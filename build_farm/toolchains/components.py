"""The optional parts of a CUDA toolkit, and the packages that supply each."""

from typing import NamedTuple

from kernelpkg.model.arch import Cuda


class Component(NamedTuple):
    """`extra` names it in NVIDIA's `cuda-toolkit` wheel, and `conda` on conda-forge."""

    extra: str
    conda: str
    header: str
    prefixes: tuple[str, ...]  # of its headers' and its libraries' names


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
    "tvm/": "run `pip install apache-tvm-ffi`",
    "dlpack/": "run `pip install apache-tvm-ffi`",
    "Python.h": "install Python's headers, which Debian and Ubuntu keep in python3-dev",
    "cutlass/": "add CUTLASS's include folder to include_dirs; `pip install nvidia-cutlass` has it",
    "cute/": "add CUTLASS's include folder to include_dirs; `pip install nvidia-cutlass` has it",
    "torch/": "a module cannot use torch's C++ API; take tensors through tvm-ffi",
    "ATen/": "a module cannot use torch's C++ API; take tensors through tvm-ffi",
}


def how_to_get(name: str, cuda: Cuda) -> str | None:
    """The remedy for a missing header, or for a missing library named as `-l` names it."""
    for component in COMPONENTS:
        if name.startswith(component.prefixes):
            return (
                f"run `pip install 'cuda-toolkit[{component.extra}]=={cuda}.*'`, "
                f"or add conda-forge's {component.conda} to the toolkit"
            )
    return next((hint for prefix, hint in _OTHERS.items() if name.startswith(prefix)), None)
