"""A launch as a torch operator, which is how `torch.compile` puts one into its graph.

A signature does not say which tensors a kernel writes, so the operator declares that it may write
them all. When the graph runs, the operator makes the ordinary launch, with its ordinary checks.
"""

import itertools
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kernelpkg.errors import LaunchError

_kernels: WeakValueDictionary[int, Any] = WeakValueDictionary()
_in_graphs: set[object] = set()  # kept alive, because a graph holds only a kernel's number
_numbers = itertools.count()


def register(kernel: object) -> int:
    _kernels[number := next(_numbers)] = kernel
    return number


def is_symbolic(value: object) -> bool:
    """Return True if a value holds a fake tensor or a symbolic number, as under `make_fx`."""
    if isinstance(value, tuple | list):
        return any(map(is_symbolic, value))
    if isinstance(value, Tensor):
        return type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return isinstance(value, torch.SymInt | torch.SymFloat)


def record(kernel: int, index: Sequence[Any], *arguments: Any) -> None:
    """Add a launch to the traced graph. In `order`, t is a tensor, n a number and 0 None."""
    tensors = [a.detach() if a.requires_grad else a for a in arguments if isinstance(a, Tensor)]
    if not tensors:
        raise LaunchError("a compiled launch needs a tensor", "without one, the compiler drops it")
    numbers = [a for a in arguments if a is not None and not isinstance(a, Tensor)]
    order = "".join(
        ["t" if isinstance(a, Tensor) else "0" if a is None else "n" for a in arguments]
    )
    grid, block = [list(s) if isinstance(s, (tuple, list)) else [s] for s in index[:2]]
    shared = index[2] if len(index) > 2 else 0
    torch.ops.kernelpkg.launch(kernel, grid, block, shared, order, tensors, numbers)


def _run(
    kernel: int,
    grid: list[int],
    block: list[int],
    shared: int,
    order: str,
    tensors: list[Tensor],
    numbers: list[float],
) -> None:
    sources: dict[str, Any] = {"t": iter(tensors), "n": iter(numbers), "0": itertools.repeat(None)}
    index = (grid[0], block[0], shared) if len(grid) == len(block) == 1 else (grid, block, shared)
    _kernels[kernel][index](*[next(sources[letter]) for letter in order])


def _keep(kernel: int, *_arguments: object) -> None:
    """Keep a traced kernel alive. This runs in place of the launch while a graph is traced."""
    _in_graphs.add(_kernels[kernel])


_library = torch.library.Library("kernelpkg", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "launch(int kernel, SymInt[] grid, SymInt[] block, SymInt shared, str order, "
    "Tensor(a!)[] tensors, Scalar[] numbers) -> ()",
    # Kernels index raw memory, so the compiler must not lay a tensor out in another way.
    tags=[getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)],
)
_library.impl("launch", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kernelpkg::launch", _keep, lib=_library)
