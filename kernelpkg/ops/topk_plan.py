"""The rules for launching top-k. They must match manifests/topk/topk.cu."""

from typing import NamedTuple

import torch

from kernelpkg.ops.tensors import FORMAT_NAMES, VECTOR_BYTES, WARP, ceil_div, next_power_of_two

MAX_COLUMNS = 2**20
MAX_K = 2048
MAX_SEGMENTS = 10 * 1024  # with the largest k and block, this fills shared memory
CLUSTERS = 2, 4, 8
THREADS = 256, 512, 1024
VECTORS_PER_BLOCK = 2048  # with fewer, sharing a row costs more than it saves


class Shape(NamedTuple):
    dtype: torch.dtype
    rows: int
    columns: int
    k: int

    @property
    def vectors(self) -> int:
        """Return the number of 16-byte vectors in a row."""
        return self.columns * self.dtype.itemsize // VECTOR_BYTES


class Gpu(NamedTuple):
    multiprocessors: int
    has_clusters: bool


class Variant(NamedTuple):
    """A way to split the work. All give the same result."""

    blocks: int  # per row, as a cluster
    threads: int  # per block

    def __str__(self) -> str:
        return f"{self.blocks}x{self.threads}"


class Layout(NamedTuple):
    capacity: int  # of the list of candidates
    segment_shift: int  # a segment is 2**segment_shift vectors
    shared_bytes: int


def supported(dtype: torch.dtype, columns: int, k: int) -> bool:
    return dtype in FORMAT_NAMES and 0 < k <= min(MAX_K, columns) and columns <= MAX_COLUMNS


def variants(gpu: Gpu, shape: Shape) -> list[Variant]:
    """Return the variants that are worth timing, the default first."""
    blocks = (1, *CLUSTERS) if gpu.has_clusters else (1,)
    others = (Variant(b, threads) for b in blocks for threads in THREADS)
    return list(dict.fromkeys([default_variant(gpu, shape), *others]))


def default_variant(gpu: Gpu, shape: Shape) -> Variant:
    """Choose a variant: several blocks for each of few rows, or small blocks for many rows."""
    blocks = 1
    for more in CLUSTERS if gpu.has_clusters else ():
        # A cluster sits within one part of the chip, so large ones leave multiprocessors over.
        usable = gpu.multiprocessors if more == 2 else gpu.multiprocessors * 3 // 4
        if more * shape.rows <= usable and more * VECTORS_PER_BLOCK <= shape.vectors:
            blocks = more
    large = shape.rows <= gpu.multiprocessors and (shape.k > 512 or blocks == 1)
    wanted = next_power_of_two(max(shape.vectors // 8, shape.k // 2, 64))
    return Variant(blocks, min(wanted, 1024 if large else 512))


def layout(shape: Shape, threads: int) -> Layout:
    """Lay out shared memory. Segments of sqrt(vectors / k) vectors balance the two passes."""
    balanced = ((shape.vectors // shape.k).bit_length() - 1) // 2
    fitting = next_power_of_two(ceil_div(shape.vectors, MAX_SEGMENTS)).bit_length() - 1
    shift = min(max(balanced, fitting), WARP.bit_length() - 1)
    capacity = max(2 * next_power_of_two(shape.k), 128)
    histogram, candidates, chosen = 16 * threads, 8 * capacity, 2 * capacity
    maxima = max(4 * ceil_div(shape.vectors, 1 << shift), candidates)
    return Layout(capacity, shift, histogram + candidates + chosen + maxima)
