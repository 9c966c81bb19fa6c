"""Calls to the CUDA driver. Importing this starts nothing; loading a kernel starts CUDA.

A launch is packed into prepared memory, which avoids converting a dozen Python objects each time.
"""

import ctypes
import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelpkg.errors import LaunchError

# A launch's grid (x, y, z), block (x, y, z) and bytes of dynamic shared memory.
Shape = tuple[int, int, int, int, int, int, int]

SLOT = 8  # bytes for each argument, whatever its type
# A CUlaunchConfig: the packed shape and the stream, which vary, and then its attributes.
SHAPE = struct.Struct("=7I")
SHAPE_AND_STREAM = f"{SHAPE.size}s4xQ"
_CONFIG = struct.Struct(f"={SHAPE_AND_STREAM}QI4x")

_FIRST_WITH_OVERLAP = 9, 0


class Frame:
    """The memory of one launch: a slot for each argument, and then the configuration."""

    def __init__(self, count: int, attributes: int) -> None:
        self.memory = bytearray(count * SLOT) + _CONFIG.pack(b"", 0, attributes, bool(attributes))
        first = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
        end = first + count * SLOT
        self.config = cuda.CUlaunchConfig(_ptr=end)
        self._pointers = (ctypes.c_void_p * count)(*range(first, end, SLOT))
        self.params = ctypes.addressof(self._pointers) if count else 0
        self.context = (ctypes.c_uint64 * 1)()


class Function:
    """A kernel that is loaded on one device, and may use all the shared memory that it has."""

    def __init__(self, image: bytes, name: str, device: int, overlap: bool = False) -> None:
        what = f"cannot load the kernel {name} on cuda:{device}"
        attribute = cuda.CUfunction_attribute
        self._context = _primary_context(device)
        with _current(self._context):
            kernel = _call(what, cuda.cuLibraryGetKernel, _library(image), name.encode())
            handle = _call(what, cuda.cuKernelGetFunction, kernel)
            self.most_threads, static = (
                _call(what, cuda.cuFuncGetAttribute, which, handle)
                for which in (
                    attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
                    attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                )
            )
            # A high limit costs a launch nothing, and setting it once leaves threads no race.
            limit = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            self.most_shared_bytes = _call(what, cuda.cuDeviceGetAttribute, limit, device) - static
            dynamic = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _call(what, cuda.cuFuncSetAttribute, handle, dynamic, self.most_shared_bytes)
        overlap = overlap and torch.cuda.get_device_capability(device) >= _FIRST_WITH_OVERLAP
        self._attributes: int = _overlap_attribute().getPtr() if overlap else 0
        self._handle = handle
        self.idle: list[Frame] = []  # a launch takes one out, so no two threads share one
        # torch's current stream. The public way to ask costs as much as a launch.
        self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, device)
        # Through cuda-bindings, this one would make an object for the context at every launch.
        self._get_context = ctypes.PyDLL("libcuda.so.1").cuCtxGetCurrent

    def take_frame(self, count: int) -> Frame:
        try:
            return self.idle.pop()
        except IndexError:
            return Frame(count, self._attributes)

    def launch(self, frame: Frame) -> int:
        """Queue a packed frame, and free it for reuse. Return the driver's status: 0 is success."""
        self._get_context(frame.context)
        if frame.context[0] == self._context:
            status: int = cuda.cuLaunchKernelEx(frame.config, self._handle, frame.params, 0)[0]
        else:
            with _current(self._context):  # another device is current, or the thread is new
                status = cuda.cuLaunchKernelEx(frame.config, self._handle, frame.params, 0)[0]
        self.idle.append(frame)
        return status


def current_device() -> int:
    _start()
    return torch.cuda.current_device()


def explain(status: Any) -> str:
    text = cuda.cuGetErrorString(status)[1]
    return f"{text.decode()} ({status.name})" if text else str(status.name)


@contextmanager
def _current(context: int) -> Iterator[None]:
    _call("cannot use the GPU", cuda.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


@functools.cache
def _overlap_attribute() -> Any:
    """Return the attribute that turns on programmatic dependent launch."""
    attribute = cuda.CUlaunchAttribute()
    attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@functools.cache
def _library(image: bytes) -> Any:
    """Load a cubin. It is never unloaded, because a CUDA graph may still hold its kernels."""
    return _call("cannot load a cubin", cuda.cuLibraryLoadData, image, None, None, 0, None, None, 0)


@functools.cache
def _primary_context(device: int) -> int:
    """Return the device's primary context, which is the one that torch uses."""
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
