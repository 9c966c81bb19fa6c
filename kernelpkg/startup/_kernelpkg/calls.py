"""Wrap another module's function, and look at who is calling."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Make calls of `owner.name` go to `wrapper(original, *arguments)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def function(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    is_static = isinstance(vars(owner).get(name), staticmethod)
    setattr(owner, name, staticmethod(function) if is_static else function)


def frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back
