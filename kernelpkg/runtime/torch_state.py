"""Ask torch about ranks, graph captures and tracing, without importing it."""

import os
import sys
from collections.abc import Callable, Sized
from typing import Any, TypeVar

from kernelpkg.errors import InputError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_C10D = "torch.distributed.distributed_c10d"


def untraced(method: F) -> F:
    """Make `torch.compile` run a method while tracing, and leave it out of the graph.

    This is `torch.compiler.assume_constant_result`, which takes seconds to import.
    """
    method._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return method


def has_started_cuda() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def capturing_stream() -> Any:
    """Return this thread's current stream if it is capturing a CUDA graph, else None."""
    if has_started_cuda() and (cuda := sys.modules["torch"].cuda).is_current_stream_capturing():
        return cuda.current_stream()
    return None


def is_capturing(stream: Any) -> bool:
    with sys.modules["torch"].cuda.stream(stream):
        return capturing_stream() is not None


def is_one_of_several() -> bool:
    """Return True if this process is one of several ranks, or was launched to become one."""
    if distributed := _distributed():
        return bool(distributed.get_world_size() > 1)
    size = os.environ.get("WORLD_SIZE", "").strip()
    return size.isdecimal() and int(size) > 1


def groups_to_come() -> Sized:
    """Return a live view that stays empty until this process may have joined other ranks.

    A switch checks it at every call, where `torch.distributed.is_initialized()` would be too slow.
    """
    world = getattr(sys.modules.get(_C10D), "_world", None)
    if _distributed():
        return _UntilReplaced(world) if world and not is_one_of_several() else ()
    return world.pg_map if world else _UntilImported()


class _UntilReplaced:
    """Empty until the default process group is replaced, perhaps by a larger one."""

    def __init__(self, world: Any) -> None:
        import weakref  # torch has imported it, and a hit need not

        self._world = world
        self._group = weakref.ref(world.default_pg)

    def __len__(self) -> int:
        return self._world.default_pg is not self._group()


class _UntilImported:
    def __len__(self) -> int:
        return _C10D in sys.modules


def gather(value: T, group: Any = None) -> list[T]:
    """Return every rank's value, by one collective. With no process group, return [value]."""
    if (distributed := _distributed()) is None:
        if is_one_of_several():
            raise InputError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group yet",
                "call this after torch.distributed.init_process_group()",
            )
        return [value]
    if distributed.get_rank(group) < 0:
        raise InputError("this rank is not in the group", "call this on the group's ranks only")
    values: list[Any] = [None] * distributed.get_world_size(group)
    with sys.modules["torch"].inference_mode(False):  # gloo's thread must write to the tensors
        distributed.all_gather_object(values, value, group)
    return values


def ranks_of(group: Any = None) -> list[int]:
    """Return the global rank of each value that `gather` returns."""
    if (distributed := _distributed()) is None:
        return [0]
    return list(distributed.get_process_group_ranks(group or distributed.group.WORLD))


def _distributed() -> Any:
    distributed = sys.modules.get("torch.distributed")
    ready = distributed and distributed.is_available() and distributed.is_initialized()
    return distributed if ready else None
