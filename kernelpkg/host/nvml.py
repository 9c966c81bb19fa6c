"""The few calls of NVML, the driver's management library, that the probe makes.

NVIDIA's own binding takes three times as long to import as these calls take to run.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from kernelpkg.model.arch import Arch, Cuda

_LIBRARY = "libnvidia-ml.so.1"
_TEXT_BYTES = 96  # nvml.h's largest buffer for a name, a UUID or a version


class NvmlError(Exception):
    """NVML cannot be loaded, or a call of it failed."""


class Nvml:
    """A started NVML. Each method may raise NvmlError."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        library.nvmlErrorString.restype = ctypes.c_char_p

    def driver(self) -> tuple[str, Cuda]:
        """Return the driver's version, and the newest CUDA that it runs."""
        cuda = self._number("nvmlSystemGetCudaDriverVersion")
        return self._text("nvmlSystemGetDriverVersion"), Cuda(cuda // 1000, cuda % 1000 // 10)

    def count(self) -> int:
        return self._number("nvmlDeviceGetCount_v2")

    def gpu(self, index: int) -> tuple[str, Arch, str]:
        """Return a GPU's name, arch and UUID."""
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        self.call("nvmlDeviceGetHandleByIndex_v2", index, ctypes.byref(handle))
        self.call("nvmlDeviceGetCudaComputeCapability", handle, *map(ctypes.byref, (major, minor)))
        name = self._text("nvmlDeviceGetName", handle)
        return name, Arch(major.value, minor.value), self._text("nvmlDeviceGetUUID", handle)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise NvmlError(self._library.nvmlErrorString(status).decode())

    def _number(self, function: str) -> int:
        self.call(function, ctypes.byref(number := ctypes.c_int()))
        return number.value

    def _text(self, function: str, *arguments: object) -> str:
        self.call(function, *arguments, text := ctypes.create_string_buffer(_TEXT_BYTES), len(text))
        return text.value.decode()


@contextmanager
def started() -> Iterator[Nvml]:
    """Start NVML for the block. Shutting it down afterwards lets go of the GPUs."""
    try:
        library = ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise NvmlError(str(error)) from None
    nvml = Nvml(library)
    nvml.call("nvmlInit_v2")
    try:
        yield nvml
    finally:
        library.nvmlShutdown()
