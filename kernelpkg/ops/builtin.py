"""Join a launch function and its torch fallback into one op."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch.compiler import is_compiling

from kernelpkg.runtime.launcher import Kernel
from kernelpkg.runtime.switch import BuiltinSwitch

R = TypeVar("R")


class Builtin(Generic[R]):
    """A switch that `torch.compile` sees as one operator, `kernelpkg::NAME`.

    The operator picks the path, so compiled code switches with no recompile. Eager calls skip it,
    for speed. `shapes` allocates the results. The first argument's device is the call's.
    """

    def __init__(
        self,
        module: str,
        name: str,
        *,
        fast: Callable[..., R],
        fallback: Callable[..., R],
        shapes: Callable[..., R],
    ) -> None:
        self.switch = switch = BuiltinSwitch(module)

        def run(*arguments: Any) -> R:
            return (fast if switch.is_fast(arguments[0].get_device()) else fallback)(*arguments)

        self._run = run
        self._operator: Callable[..., R] = torch.library.custom_op(
            f"kernelpkg::{name}",
            run,
            mutates_args=(),
            schema=torch.library.infer_schema(fallback, mutates_args=()),
        )
        torch.library.register_fake(f"kernelpkg::{name}", shapes)

    def __call__(self, *arguments: Any) -> R:
        return (self._operator if is_compiling() else self._run)(*arguments)

    def kernel(self, name: str, device: int) -> Kernel:
        kernel: Kernel = getattr(self.switch.kernels(device), name)
        return kernel
