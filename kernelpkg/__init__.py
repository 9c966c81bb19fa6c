"""A package manager for GPU kernels."""

from typing import TYPE_CHECKING

from kernelpkg.adapters.flashinfer import serve_flashinfer
from kernelpkg.errors import KernelpkgError
from kernelpkg.runtime.agree import agree
from kernelpkg.runtime.module import Module, get
from kernelpkg.runtime.switch import Switch, switch

if TYPE_CHECKING:
    from collections.abc import Sequence

    from torch import Tensor

    from kernelpkg.runtime.tensor_maps import TensorMap

__all__ = [
    "KernelpkgError",
    "Module",
    "Switch",
    "agree",
    "get",
    "serve_flashinfer",
    "switch",
    "tensor_map",
]
__version__ = "0.1.0"


def tensor_map(tensor: "Tensor", box: "Sequence[int]", *, swizzle: int = 0) -> "TensorMap":
    """Return the argument for a `tensor_map` parameter, which a kernel takes as a `CUtensorMap`.

    Args:
        tensor: A CUDA tensor of 1 to 5 dimensions, the last of them contiguous.
        box: The shape of the tile that one copy moves, in the order of `tensor.shape`.
        swizzle: The span of the swizzle in shared memory: 32, 64 or 128 bytes, or 0 for none.
    """
    from kernelpkg.runtime.tensor_maps import TensorMap  # brings torch and the CUDA driver

    return TensorMap(tensor, box, swizzle)
