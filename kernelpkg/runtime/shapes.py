"""Check a launch's grid, block and options. None of this needs a GPU."""

import numbers
import operator
from typing import Any, NamedTuple

from kernelpkg.errors import LaunchError

Dimensions = tuple[int, int, int]
# A launch's grid (x, y, z), block (x, y, z) and bytes of dynamic shared memory.
Shape = tuple[int, int, int, int, int, int, int]

MOST_BLOCKS = 2**31 - 1
_MOST_BLOCKS_YZ = 65535
MOST_THREADS = 1024
_MOST_THREADS_Z = 64
# These two are what the driver can be asked for. It knows the device's limits.
_MOST_SHARED_BYTES = 2**31 - 1
_MOST_CLUSTER_SIDE = 255

_LIMITS = {
    "grid": (MOST_BLOCKS, _MOST_BLOCKS_YZ, _MOST_BLOCKS_YZ),
    "block": (MOST_THREADS, MOST_THREADS, _MOST_THREADS_Z),
    "cluster": (_MOST_CLUSTER_SIDE,) * 3,
}
_PADDING = {1: (1, 1), 2: (1,), 3: ()}
_HOW_TO_LAUNCH = "write kernel[grid, block](...) or kernel[grid, block, shared_bytes](...)"


class Options(NamedTuple):
    """How a kernel is launched, apart from its shape."""

    cluster: Dimensions | None = None
    overlap: bool = False
    cooperative: bool = False

    def changed(self, name: str, cluster: object, **switches: object) -> "Options":
        """Check and return these options, with each one that is not None replaced."""
        changes: dict[str, Any] = {k: v for k, v in switches.items() if v is not None}
        for option, value in changes.items():
            if not isinstance(value, bool):
                raise LaunchError(f"{name}: {option} cannot be {value!r}", "give True or False")
        if cluster is not None:
            changes["cluster"] = _dimensions(name, "cluster", cluster)
        return self._replace(**changes)


def plain_shape(index: Any) -> Shape | None:
    """Return `shape_of(index)` quickly if it is valid and only tuples and ints, else None."""
    try:
        grid, block, shared = index if len(index) == 3 else index + (0,)  # noqa: RUF005
        a, b, c = (grid, 1, 1) if type(grid) is int else grid + _PADDING[len(grid)]
        x, y, z = (block, 1, 1) if type(block) is int else block + _PADDING[len(block)]
    except (TypeError, ValueError, KeyError):
        return None
    if (
        type(a) is type(b) is type(c) is type(x) is type(y) is type(z) is type(shared) is int
        and 0 <= a <= MOST_BLOCKS
        and 0 <= b | c <= _MOST_BLOCKS_YZ
        and x > 0
        and 0 < z <= _MOST_THREADS_Z
        and 0 < x * y * z <= MOST_THREADS
        and 0 <= shared <= _MOST_SHARED_BYTES
    ):
        return a, b, c, x, y, z, shared
    return None


def shape_of(name: str, index: object) -> Shape:
    """Check and return the shape between the brackets of `kernel[grid, block, shared_bytes]`."""
    if not isinstance(index, tuple) or len(index) not in (2, 3):
        raise LaunchError(f"cannot launch {name}[{index!r}]", _HOW_TO_LAUNCH)
    grid, block, shared = (*index, 0)[:3]
    x, y, z = _dimensions(name, "block", block)
    if x * y * z > MOST_THREADS:
        raise LaunchError(
            f"{name}: a block of {x * y * z} threads is too large",
            f"use at most {MOST_THREADS} threads",
        )
    if not isinstance(shared, numbers.Integral) or not 0 <= int(shared) <= _MOST_SHARED_BYTES:
        raise LaunchError(f"{name}: shared_bytes cannot be {shared!r}", "give a number of bytes")
    return *_dimensions(name, "grid", grid), x, y, z, int(shared)


def check_whole_clusters(name: str, shape: Shape, cluster: Dimensions) -> None:
    if shape[0] % cluster[0] or shape[1] % cluster[1] or shape[2] % cluster[2]:
        raise LaunchError(
            f"{name}: the grid {shape[:3]} is not made of whole clusters of {cluster}",
            "a grid counts blocks: round each side up to a multiple of the cluster's",
        )


def _dimensions(name: str, what: str, value: object) -> Dimensions:
    limits = _LIMITS[what]
    least = 0 if what == "grid" else 1  # an empty grid, for an empty tensor, launches nothing
    sizes = value if isinstance(value, tuple | list) else (value,)
    if 1 <= len(sizes) <= 3 and all(
        isinstance(size, int | numbers.Integral) and least <= int(size) <= limit
        for size, limit in zip(sizes, limits, strict=False)
    ):
        x, y, z = (*map(operator.index, sizes), 1, 1)[:3]
        return x, y, z
    raise LaunchError(
        f"{name}: the {what} cannot be {value!r}",
        f"give an integer, or a tuple of up to three, from {least} up to {limits}",
    )
