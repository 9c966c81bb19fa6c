"""Checks and conversions that the ops share."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernelpkg.errors import InputError

INT32_MAX = 2**31 - 1

# The kernels' dtypes: as their names spell them, and as floats.cuh numbers them.
FORMAT_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
FORMAT_NUMBERS = {dtype: number for number, dtype in enumerate(FORMAT_NAMES)}

VECTOR_BYTES = 16
WARP = 32

# Every supported GPU gives a block 99 KiB. The rest is left for the kernels' static variables.
MAX_SHARED_BYTES = 98 * 1024


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def wants_gradient(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def allocator(
    device: torch.device, shape: tuple[int, int], first: torch.dtype, second: torch.dtype
) -> Callable[[], tuple[Tensor, Tensor]]:
    """Return a function that allocates two matrices on a GPU, in less time than `torch.empty`.

    It allocates as Inductor's code does: on the current device, without torch's dispatcher.
    """
    quickly = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    current_device, modes = torch._C._cuda_getDevice, torch._C._len_torch_dispatch_stack
    index, strides = device.index, (shape[1], 1)

    def allocate() -> tuple[Tensor, Tensor]:
        if quickly and current_device() == index and not modes():
            return quickly(shape, strides, first), quickly(shape, strides, second)
        one = torch.empty(shape, dtype=first, device=device)
        return one, torch.empty_like(one, dtype=second)

    return allocate


def check_tensor(name: str, tensor: Tensor, dims: int, device: torch.device) -> None:
    if tensor.ndim != dims:
        raise InputError(f"{name} must be {dims}-dimensional, not of shape {tuple(tensor.shape)}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the other tensors are on {device}")


def as_indices(name: str, tensor: Tensor, dims: int, device: torch.device) -> Tensor:
    """Return a tensor as contiguous int32. A number too large for that stays out of range."""
    check_tensor(name, tensor, dims, device)
    if tensor.dtype is torch.int32:
        return tensor.contiguous()
    if tensor.dtype is torch.int64:
        return tensor.clamp(-1, INT32_MAX).int().contiguous()
    raise InputError(f"{name} must be int32 or int64, not {tensor.dtype}")
