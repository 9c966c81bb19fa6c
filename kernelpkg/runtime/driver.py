"""Calls to the CUDA driver. Importing this starts nothing; loading a kernel starts CUDA."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from cuda.bindings import driver as cuda

from kernelpkg.errors import LaunchError

_HOPPER = 9, 0  # the first with clusters, tensor maps and programmatic dependent launch


def current_device() -> int:
    _start()
    return torch.cuda.current_device()


def is_hopper_or_later(device: int) -> bool:
    return torch.cuda.get_device_capability(device) >= _HOPPER


def require_hopper(feature: str, device: int) -> None:
    if not is_hopper_or_later(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise LaunchError(
            f"{feature} needs compute capability 9.0 or later; cuda:{device} has {major}.{minor}",
            "use another kernel, or a fallback, on this GPU",
        )


def explain(code: int) -> str:
    status = cuda.CUresult(code)
    text = cuda.cuGetErrorString(status)[1]
    return f"{text.decode()} ({status.name})" if text else str(status.name)


@contextmanager
def on_device(device: int) -> Iterator[None]:
    call("cannot use the GPU", cuda.cuCtxPushCurrent, primary_context(device))
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


@functools.cache
def load_library(image: bytes) -> Any:
    """Load a cubin. It is never unloaded, because a CUDA graph may still hold its kernels."""
    return call("cannot load a cubin", cuda.cuLibraryLoadData, image, None, None, 0, None, None, 0)


@functools.cache
def primary_context(device: int) -> int:
    """Return the device's primary context, which is the one that torch uses."""
    _start()
    what = f"cannot use cuda:{device}"
    return int(call(what, cuda.cuDevicePrimaryCtxRetain, call(what, cuda.cuDeviceGet, device)))


def _start() -> None:
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (AssertionError, RuntimeError) as error:
        raise LaunchError(
            f"cannot start CUDA: {error}", "a launch needs a GPU and a CUDA build of torch"
        ) from None


def call(what: str, function: Any, *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status:
        raise LaunchError(
            f"{what}: {explain(status)}",
            "`kernelpkg doctor` shows the GPU and its driver; KERNELPKG_ARCH, if set, must match",
        )
    return results[0] if results else None
