"""A launch as a torch operator, which is how `torch.compile` puts one into its graph.

A signature does not say which tensors a kernel writes, so the operator declares that it may write
them all. When the graph runs, the operator makes the ordinary launch, with its ordinary checks.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from kernelpkg.errors import LaunchError
from kernelpkg.runtime.tensor_maps import RawTensorMap, TensorMap, is_fake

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
    if isinstance(value, Tensor | TensorMap):
        return is_fake(value if isinstance(value, Tensor) else value.tensor)
    return isinstance(value, torch.SymInt | torch.SymFloat)


class Traced:
    """Stands for a kernel in a trace. It holds the options, which the graph applies as it runs."""

    def __init__(
        self, kernel: int, cluster: Any = None, overlap: Any = None, cooperative: Any = None
    ) -> None:
        self._kernel = kernel
        self._options = cluster, overlap, cooperative

    def options(
        self, *, cluster: Any = None, overlap: Any = None, cooperative: Any = None
    ) -> "Traced":
        pairs = zip((cluster, overlap, cooperative), self._options, strict=True)
        return Traced(self._kernel, *[old if new is None else new for new, old in pairs])

    @property
    def overlapping(self) -> "Traced":
        return self.options(overlap=True)

    def __getitem__(self, index: Sequence[Any]) -> Callable[..., None]:
        return functools.partial(_record, self._kernel, self._options, index)


def _record(kernel: int, options: Sequence[Any], index: Sequence[Any], *arguments: Any) -> None:
    """Add a launch to the traced graph."""
    tensors: list[Tensor] = []
    numbers: list[Any] = []
    order = " ".join([_take_apart(argument, tensors, numbers) for argument in arguments])
    if not tensors:
        _refuse("a compiled launch needs a tensor", "without one, the compiler drops it")
    tensors = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]
    shape = _sides(index[0]), _sides(index[1]), index[2] if len(index) > 2 else 0
    cluster = None if options[0] is None else _sides(options[0])
    torch.ops.kernelpkg.launch(kernel, *shape, order, tensors, numbers, cluster, *options[1:])


def _refuse(message: str, hint: str) -> NoReturn:
    if is_dynamo_compiling():  # under fullgraph=True, it would only say that it cannot trace this
        torch._dynamo.graph_break(msg=f"{message}; {hint}")
    raise LaunchError(message, hint)


def _sides(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (tuple, list)) else [value]


def _take_apart(value: Any, tensors: list[Tensor], numbers: list[Any]) -> str:
    """Add a value's parts to the lists, and return the words that `_put_together` reads.

    t is a tensor, n a number and 0 None. m is a tensor map, whose box follows. A tuple is its
    fields between parentheses, with a NamedTuple's names joined to the first.
    """
    if value is None:
        return "0"
    if isinstance(value, Tensor):
        tensors.append(value)
        return "t"
    if isinstance(value, TensorMap):
        tensors.append(value.tensor)
        numbers.append(value.swizzle)
        return "m " + _take_apart(value.box, tensors, numbers)
    if isinstance(value, (tuple, list)):
        names = ",".join(getattr(type(value), "_fields", ()))
        return " ".join(["(" + names, *[_take_apart(v, tensors, numbers) for v in value], ")"])
    if isinstance(value, RawTensorMap):
        _refuse(
            "a compiled launch cannot take a CUtensorMap, which hides its tensor from the compiler",
            "use kernelpkg.tensor_map()",
        )
    numbers.append(value)
    return "n"


def _put_together(words: Iterator[str], tensors: Iterator[Tensor], numbers: Iterator[Any]) -> Any:
    """Yield the values that `words` describe, up to the end of their tuple."""
    for word in words:
        if word == "t":
            yield next(tensors)
        elif word == "n":
            yield next(numbers)
        elif word == "0":
            yield None
        elif word == "m":
            tensor, swizzle = next(tensors), next(numbers)
            yield TensorMap(tensor, next(_put_together(words, tensors, numbers)), swizzle)
        elif word == ")":
            return
        else:
            yield _tuple_maker(word[1:])(_put_together(words, tensors, numbers))


@functools.cache
def _tuple_maker(names: str) -> Any:
    """Return what makes a tuple of an iterable. Its names let the launch check their order."""
    make_class: Any = collections.namedtuple
    return make_class("NamedTuple", names, rename=True)._make if names else tuple


def _run(
    number: int,
    grid: list[int],
    block: list[int],
    shared: int,
    order: str,
    tensors: list[Tensor],
    numbers: list[float],
    cluster: list[int] | None,
    overlap: bool | None,
    cooperative: bool | None,
) -> None:
    kernel = _kernels[number]
    if (cluster, overlap, cooperative) != (None, None, None):
        kernel = kernel.options(cluster=cluster, overlap=overlap, cooperative=cooperative)
    arguments = _put_together(iter(order.split()), iter(tensors), iter(numbers))
    kernel[tuple(grid), tuple(block), shared](*arguments)


def _keep(kernel: int, *_arguments: object) -> None:
    """Keep a traced kernel alive. This runs in place of the launch while a graph is traced."""
    _in_graphs.add(_kernels[kernel])


_library = torch.library.Library("kernelpkg", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define(  # type: ignore[no-untyped-call]
    "launch(int kernel, SymInt[] grid, SymInt[] block, SymInt shared, str order, "
    "Tensor(a!)[] tensors, Scalar[] numbers, SymInt[]? cluster, bool? overlap, bool? cooperative"
    ") -> ()",
    # Kernels index raw memory, so the compiler must not lay a tensor out in another way.
    tags=[getattr(torch.Tag, "needs_exact_strides", torch.Tag.needs_fixed_stride_order)],
)
_library.impl("launch", _run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("kernelpkg::launch", _keep, lib=_library)
