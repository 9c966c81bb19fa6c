"""How a top-k is launched: pure rules, in step with manifests/topk/topk.cu."""

from typing import NamedTuple

from kernelpkg.ops.tensors import VECTOR_BYTES, WARP, ceil_div, next_power_of_two

MAX_COLUMNS = 2**20
MAX_K = 2048
MAX_SEGMENTS = 10 * 1024  # with the largest k and block, this fills shared memory
CLUSTERS = 2, 4, 8
VECTORS_PER_BLOCK = 2048  # with fewer, sharing a row costs more than it saves


class Variant(NamedTuple):
    """A way to split the work. All give the same result."""

    blocks: int  # per row, as a cluster
    threads: int  # per block

    def __str__(self) -> str:
        return f"{self.blocks}x{self.threads}"


class Gpu(NamedTuple):
    multiprocessors: int
    has_clusters: bool


class Layout(NamedTuple):
    capacity: int  # of the list of candidates
    segment_shift: int  # a segment is 2**segment_shift vectors
    shared_bytes: int


def variants(gpu: Gpu) -> list[Variant]:
    blocks = (1, *CLUSTERS) if gpu.has_clusters else (1,)
    return [Variant(b, threads) for b in blocks for threads in (256, 512, 1024)]


def default_variant(gpu: Gpu, rows: int, row_bytes: int, k: int) -> Variant:
    """Spreads few rows over the whole GPU, and packs many onto it two or more at a time."""
    vectors = row_bytes // VECTOR_BYTES
    blocks = 1
    for more in CLUSTERS if gpu.has_clusters else ():
        # A cluster sits within one part of the chip, so large ones leave multiprocessors over.
        usable = gpu.multiprocessors if more == 2 else gpu.multiprocessors * 3 // 4
        if more * rows <= usable and more * VECTORS_PER_BLOCK <= vectors:
            blocks = more
    large = rows <= gpu.multiprocessors and (k > 512 or blocks == 1)
    wanted = next_power_of_two(max(vectors // 8, k // 2, 64))
    return Variant(blocks, min(wanted, 1024 if large else 512))


def layout(columns: int, itemsize: int, k: int, threads: int) -> Layout:
    """Segments of about sqrt(vectors / k) vectors balance the maxima against the second read."""
    vectors = columns * itemsize // VECTOR_BYTES
    balanced = ((vectors // k).bit_length() - 1) // 2
    fitting = next_power_of_two(ceil_div(vectors, MAX_SEGMENTS)).bit_length() - 1
    shift = min(max(balanced, fitting), WARP.bit_length() - 1)
    capacity = max(2 * next_power_of_two(k), 128)
    maxima_bytes = max(4 * ceil_div(vectors, 1 << shift), 8 * capacity)
    return Layout(capacity, shift, 16 * threads + (8 + 2) * capacity + maxima_bytes)
