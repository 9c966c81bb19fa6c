"""A kernel that is loaded on one device: how to queue it, and why the driver refused to."""

import ctypes
import functools
import math
from contextlib import suppress
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelpkg.errors import LaunchError
from kernelpkg.runtime import driver, native
from kernelpkg.runtime.acquire import Acquisition
from kernelpkg.runtime.frame import SHAPE, Frame, attributes_of
from kernelpkg.runtime.packing import packing_of
from kernelpkg.runtime.shapes import Options, Shape

_PORTABLE_CLUSTER = 8  # blocks; a larger cluster needs the function's consent


class Function:
    """A loaded kernel. It may use all of the device's shared memory, and its largest clusters."""

    def __init__(self, acquisition: Acquisition, name: str, device: int, options: Options) -> None:
        kernel = acquisition.require().bundle.kernels[name]
        self._name = name
        self._device = device
        self._packing = packing_of(kernel.params)
        self._call = functools.partial(
            driver.call, f"cannot load the kernel {name} on cuda:{device}"
        )
        self._context = driver.primary_context(device)
        self._options = options
        self._own_cluster: tuple[int, ...] | None = None  # its __cluster_dims__
        self._needs_cluster = False
        with driver.on_device(device):
            library = driver.load_library(acquisition.images[kernel.file])
            found = self._call(cuda.cuLibraryGetKernel, library, (kernel.symbol or name).encode())
            self._handle = self._call(cuda.cuKernelGetFunction, found)
            self._most_threads = self._get("MAX_THREADS_PER_BLOCK")
            # A high limit costs a launch nothing, and setting it once leaves threads no race.
            shared_bytes = self._of_device("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
            self._most_shared_bytes = shared_bytes - self._get("SHARED_SIZE_BYTES")
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", self._most_shared_bytes)
            if driver.is_hopper_or_later(device):
                self._prepare_clusters()
            else:
                if options.cluster not in (None, (1, 1, 1)):
                    driver.require_hopper(f"{name}: a cluster", device)
                self._options = Options(cooperative=options.cooperative)
        self._idle: list[Frame] = []  # a launch takes one out, so no two threads share one
        # torch's current stream on a device. The public way to ask costs as much as a launch.
        self.stream = torch._C._cuda_getCurrentRawStream
        # Through cuda-bindings, this one would make an object for the context at every launch.
        self._get_context = ctypes.PyDLL("libcuda.so.1").cuCtxGetCurrent
        # Queues what `frame.packer` packed, and returns the driver's status: 0 is success.
        self.submit: native.Submit = self._submit_in_python
        self._native, self._settings = native.launcher, acquisition.settings
        self._launches = 0

    def _submit_in_python(self, packed: bytes) -> int:
        self._launches = (launches := self._launches) + 1
        if not launches % native.BUSY and self._goes_native(is_busy=launches > 0):
            return self.submit(packed)
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._packing, self._options)
        frame.packed[:] = packed
        self._get_context(frame.context)
        if frame.context[0] == self._context:
            status: int = cuda.cuLaunchKernelEx(frame.config, self._handle, frame.params, 0)[0]
        else:
            with driver.on_device(self._device):  # another device is current, or the thread is new
                status = cuda.cuLaunchKernelEx(frame.config, self._handle, frame.params, 0)[0]
        self._idle.append(frame)
        return status

    def failure(self, shape: Shape, status: int) -> LaunchError:
        """Return the error for a launch that the driver refused, with the limit that it passed."""
        hint = None
        with suppress(LaunchError), driver.on_device(self._device):
            hint = self._block_limit(shape) or self._cluster_limit(shape) or self._grid_limit(shape)
        return LaunchError(
            f"cannot launch {self._name}[{shape[:3]}, {shape[3:6]}, {shape[6]}]: "
            f"{driver.explain(status)}",
            hint or "an earlier kernel may be at fault: CUDA_LAUNCH_BLOCKING=1 shows which",
        )

    @property
    def _cluster(self) -> tuple[int, ...] | None:
        return self._options.cluster or self._own_cluster

    def _goes_native(self, is_busy: bool) -> bool:
        """Hand `submit` over to the native launcher if that is ready. Return True if so."""
        self._native.review(self._settings, self._device, is_busy)
        if not self._native.is_loaded:
            return False
        library, attributes = ctypes.CDLL("libcuda.so.1"), attributes_of(self._options)
        handles = self._context, int(self._handle)
        self.submit = self._native.bind(library, *handles, self._packing, attributes)
        return True

    def _prepare_clusters(self) -> None:
        own = tuple(self._get(f"REQUIRED_CLUSTER_{side}") for side in ("WIDTH", "HEIGHT", "DEPTH"))
        self._own_cluster = own if all(own) else None
        self._needs_cluster = bool(self._get("CLUSTER_SIZE_MUST_BE_SET"))
        if self._own_cluster and self._cluster != own:
            raise LaunchError(
                f"{self._name} was compiled for clusters of {own}, not {self._cluster}",
                "leave out the cluster option, or the kernel's __cluster_dims__",
            )
        if math.prod(self._cluster or ()) > _PORTABLE_CLUSTER:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def _block_limit(self, shape: Shape) -> str | None:
        if shape[6] > self._most_shared_bytes:
            return f"this GPU gives it at most {self._most_shared_bytes} bytes of shared memory"
        if math.prod(shape[3:6]) > self._most_threads:
            return f"its registers or launch bounds allow at most {self._most_threads} threads"
        return None

    def _cluster_limit(self, shape: Shape) -> str | None:
        if not (cluster := self._cluster):
            return "it needs a cluster: use .options(cluster=...)" if self._needs_cluster else None
        if any(blocks % side for blocks, side in zip(shape, cluster, strict=False)):
            return f"its grid must be made of whole clusters of {cluster}"
        most = self._occupancy(cuda.cuOccupancyMaxPotentialClusterSize, shape, Options())
        if math.prod(cluster) > most:
            return f"with this block and shared memory, a cluster has at most {most} blocks"
        return None

    def _grid_limit(self, shape: Shape) -> str | None:
        if not self._options.cooperative:
            return None
        if self._cluster:
            options = Options(self._options.cluster)
            clusters = self._occupancy(cuda.cuOccupancyMaxActiveClusters, shape, options)
            most = clusters * math.prod(self._cluster)
        else:
            query = cuda.cuOccupancyMaxActiveBlocksPerMultiprocessor
            each = self._call(query, self._handle, math.prod(shape[3:6]), shape[6])
            most = each * self._of_device("MULTIPROCESSOR_COUNT")
        if math.prod(shape[:3]) > most:
            return f"a cooperative grid runs all at once, and this GPU holds at most {most} blocks"
        return None

    def _occupancy(self, query: Any, shape: Shape, options: Options) -> int:
        frame = Frame(packing_of(()), options)
        SHAPE.pack_into(frame.packed, 0, *shape)
        return int(self._call(query, self._handle, frame.config))

    def _get(self, name: str) -> int:
        which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        return int(self._call(cuda.cuFuncGetAttribute, which, self._handle))

    def _set(self, name: str, value: int) -> None:
        which = getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        self._call(cuda.cuFuncSetAttribute, self._handle, which, value)

    def _of_device(self, name: str) -> int:
        which = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self._call(cuda.cuDeviceGetAttribute, which, self._device))
