"""Tensor maps, through which the GPU's tensor memory accelerator (TMA) copies tiles of a tensor."""

import ctypes
import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import LaunchError
from kernelpkg.runtime import driver

RawTensorMap: Any = cuda.CUtensorMap

_BYTES = 128
_ALIGNMENT = 16
_MOST_DIMENSIONS = 5
_MOST_BOX_SIDE = 256
_MOST_SIDE = 2**32
_STRIDE_LIMIT = 2**40
_SWIZZLES = {0: "NONE", 32: "32B", 64: "64B", 128: "128B"}
# The type matters only to a copy that reduces. Any other dtype is copied as unsigned integers.
_ELEMENTS = {
    torch.int32: "INT32",
    torch.int64: "INT64",
    torch.float16: "FLOAT16",
    torch.bfloat16: "BFLOAT16",
    torch.float32: "FLOAT32",
    torch.float64: "FLOAT64",
}


class TensorMap:
    """What `kernelpkg.tensor_map()` returns. It keeps its tensor alive.

    One that is made in a trace is never encoded: the graph makes its own as it runs.
    """

    def __init__(self, tensor: Tensor, box: Sequence[int], swizzle: int) -> None:
        if not isinstance(tensor, Tensor):
            raise LaunchError(f"a tensor map needs a tensor, not {type(tensor).__name__}")
        self.tensor = tensor
        self.box = tuple(box) if isinstance(box, (tuple, list)) else (box,)
        self.swizzle = swizzle
        if not (is_dynamo_compiling() or is_fake(tensor)):
            tiling = tiling_of(tensor, self.box, swizzle)
            if not tensor.is_cuda:
                raise LaunchError(f"a tensor map needs a CUDA tensor, not one on {tensor.device}")
            self.encoded = _encode(tiling, tensor.get_device())

    def __repr__(self) -> str:
        return f"<tensor map of {self.tensor.dtype} {tuple(self.tensor.shape)}, box {self.box}>"

    def __reduce__(self) -> tuple[object, ...]:
        """Make a copy encode itself again, since a deep copy's tensor has another address."""
        return TensorMap, (self.tensor, self.box, self.swizzle)


class Tiling(NamedTuple):
    """What the driver encodes. Dimensions are in its order, the reverse of torch's."""

    element: str
    address: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, of all but the first dimension
    box: tuple[int, ...]
    swizzle: int


def is_fake(tensor: Tensor) -> bool:
    """Return True for a tensor that is only being traced, as under `make_fx`."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def bytes_of(tensor_map: Any) -> bytes:
    if isinstance(tensor_map, TensorMap):
        return tensor_map.encoded
    return ctypes.string_at(tensor_map.getPtr(), _BYTES)


def tiling_of(tensor: Tensor, box: tuple[Any, ...], swizzle: Any) -> Tiling:
    """Check and return a tiling. The driver would say only that some value is invalid."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise LaunchError("a tensor map needs a dense tensor")
    if not all(isinstance(n, int | numbers.Integral) for n in (*box, swizzle)):
        raise LaunchError(f"a tensor map's box {box!r} and swizzle {swizzle!r} must be integers")
    layout = tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride()
    return _tiling(*layout, tuple(map(int, box)), int(swizzle))


@functools.lru_cache(1024)  # torch's allocator gives a model's steps the same addresses
def _tiling(
    dtype: torch.dtype,
    address: int,
    shape: torch.Size,
    steps: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
) -> Tiling:
    def require(holds: bool, hint: str) -> None:
        if not holds:
            what = f"{dtype} {tuple(shape)} with strides {steps}, in boxes of {box}"
            raise LaunchError(f"cannot make a tensor map of {what}", hint)

    item = dtype.itemsize
    require(item <= 8, "an element has at most 8 bytes")
    require(1 <= len(shape) <= _MOST_DIMENSIONS, f"it needs 1 to {_MOST_DIMENSIONS} dimensions")
    require(all(1 <= n <= _MOST_SIDE for n in shape), "each dimension needs 1 to 2**32 elements")
    require(steps[-1] == 1 or shape[-1] == 1, "the last dimension must be contiguous")
    require(not address % _ALIGNMENT, f"the tensor must start at a multiple of {_ALIGNMENT} bytes")
    # Where a dimension has one element, torch's stride may be anything.
    strides = [
        step * item if size > 1 else max(step * item + -step * item % _ALIGNMENT, _ALIGNMENT)
        for size, step in zip(shape[:-1], steps, strict=False)
    ]
    require(
        all(stride < _STRIDE_LIMIT and not stride % _ALIGNMENT for stride in strides),
        f"each stride but the last must be a multiple of {_ALIGNMENT} bytes: pad the rows",
    )
    require(len(box) == len(shape), "the box needs a side for each dimension")
    require(all(1 <= n <= _MOST_BOX_SIDE for n in box), f"a box's side is 1 to {_MOST_BOX_SIDE}")
    row = box[-1] * item
    require(not row % _ALIGNMENT, f"a box's row has {row} bytes, not a multiple of {_ALIGNMENT}")
    require(swizzle in _SWIZZLES, f"swizzle is 0, 32, 64 or 128 bytes, not {swizzle}")
    require(
        not 0 < swizzle < row, f"a box's row has {row} bytes, more than the swizzle's {swizzle}"
    )
    element = _ELEMENTS.get(dtype, f"UINT{8 * item}")
    return Tiling(element, address, tuple(shape)[::-1], tuple(strides[::-1]), box[::-1], swizzle)


def driver_arguments(tiling: Tiling) -> tuple[object, ...]:
    """Return the arguments of `cuTensorMapEncodeTiled`."""
    return (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{tiling.element}"),
        len(tiling.sizes),
        tiling.address,
        list(map(cuda.cuuint64_t, tiling.sizes)),
        list(map(cuda.cuuint64_t, tiling.strides or (0,))),  # an empty list would be a null pointer
        list(map(cuda.cuuint32_t, tiling.box)),
        [cuda.cuuint32_t(1) for _ in tiling.box],
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{_SWIZZLES[tiling.swizzle]}"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@functools.lru_cache(1024)
def _encode(tiling: Tiling, device: int) -> bytes:
    driver.require_hopper("a tensor map", device)
    with driver.on_device(device):
        status, raw = cuda.cuTensorMapEncodeTiled(*driver_arguments(tiling))
    if status:
        raise LaunchError(
            f"cannot make a tensor map of {tiling}: {driver.explain(status)}",
            "a box must fit in shared memory",
        )
    return bytes_of(raw)
