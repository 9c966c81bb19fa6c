"""The calls to the CUDA driver. Importing this starts nothing; loading a kernel starts CUDA."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from kernelpkg.errors import LaunchError

# A launch's grid (x, y, z), block (x, y, z) and bytes of dynamic shared memory.
Shape = tuple[int, int, int, int, int, int, int]

_FIRST_WITH_OVERLAP = 9, 0


class Function(NamedTuple):
    """A kernel that is loaded on one device."""

    handle: Any
    context: int
    most_threads: int
    most_shared_bytes: int
    can_overlap: bool


def load_function(image: bytes, name: str, device: int) -> Function:
    """Load a kernel of a cubin, and let it use all the shared memory that the device has."""
    what = f"cannot load the kernel {name} on cuda:{device}"
    with current(context := _primary_context(device)):
        kernel = _call(what, cuda.cuLibraryGetKernel, _library(image), name.encode())
        handle = _call(what, cuda.cuKernelGetFunction, kernel)
        attribute = cuda.CUfunction_attribute
        threads, static = (
            _call(what, cuda.cuFuncGetAttribute, which, handle)
            for which in (
                attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
            )
        )
        # Raising the limit costs a launch nothing, and doing it once leaves no race for threads.
        limit = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
        shared = _call(what, cuda.cuDeviceGetAttribute, limit, device) - static
        dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(what, cuda.cuFuncSetAttribute, handle, dynamic, shared)
    can_overlap = torch.cuda.get_device_capability(device) >= _FIRST_WITH_OVERLAP
    return Function(handle, context, threads, shared, can_overlap)


def launch(function: Function, shape: Shape, device: int, params: int, overlap: bool) -> Any:
    """Queue a kernel on torch's current stream. Returns the driver's status, which is 0 if good."""
    if int(cuda.cuCtxGetCurrent()[1] or 0) != function.context:
        with current(function.context):  # another device is current, or the thread is new
            return launch(function, shape, device, params, overlap)
    stream = torch._C._cuda_getCurrentRawStream(device)  # the public way costs as much as a launch
    if overlap and function.can_overlap:
        return cuda.cuLaunchKernelEx(_overlapping(shape, stream), function.handle, params, 0)[0]
    return cuda.cuLaunchKernel(function.handle, *shape, stream, params, 0)[0]


def current_device() -> int:
    _start()
    return torch.cuda.current_device()


@contextmanager
def current(context: int) -> Iterator[None]:
    _call("cannot use the GPU", cuda.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def explain(status: Any) -> str:
    text = cuda.cuGetErrorString(status)[1]
    return f"{text.decode()} ({status.name})" if text else str(status.name)


@functools.lru_cache(maxsize=256)
def _overlapping(shape: Shape, stream: int) -> Any:
    """A configuration for programmatic dependent launch."""
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = shape[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ, config.sharedMemBytes = shape[3:]
    config.hStream = stream
    config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.cache
def _library(image: bytes) -> Any:
    """Never unloaded: a CUDA graph may hold its kernels for as long as the process lives."""
    return _call("cannot load a cubin", cuda.cuLibraryLoadData, image, None, None, 0, None, None, 0)


@functools.cache
def _primary_context(device: int) -> int:
    """The context that torch uses."""
    _start()
    what = f"cannot use cuda:{device}"
    return int(_call(what, cuda.cuDevicePrimaryCtxRetain, _call(what, cuda.cuDeviceGet, device)))


def _start() -> None:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        raise LaunchError(
            f"cannot start CUDA: {error}", "a launch needs a GPU and a CUDA build of torch"
        ) from None


def _call(what: str, function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise LaunchError(
            f"{what}: {explain(status)}",
            "`kernelpkg doctor` shows the GPU and its driver; KERNELPKG_ARCH, if set, must match",
        )
    return results[0] if results else None
