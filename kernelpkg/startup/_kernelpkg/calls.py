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
    if not callable(original):
        raise TypeError(f"{name} is not a function")
    classes = getattr(owner, "__mro__", ())
    declared: Any = next((vars(kind)[name] for kind in classes if name in vars(kind)), None)
    if is_decorated := isinstance(declared, (staticmethod, classmethod)):
        original = declared.__func__

    @functools.wraps(original)
    def function(*args: Any, **options: Any) -> Any:
        return wrapper(original, *args, **options)

    for attribute in ("cache_clear", "cache_info"):
        if hasattr(original, attribute):
            setattr(function, attribute, getattr(original, attribute))
    setattr(owner, name, type(declared)(function) if is_decorated else function)


class Patch:
    """The wrappers of one hook. If the hook or one of them fails, all of them step aside.

    A release of a tool may rename a function, change its arguments or return something else. The
    tool must then run as it would alone.
    """

    def __init__(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        self._has_failed = False

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        wrap(owner, name, functools.partial(self._call, wrapper))

    def fail(self, error: Exception) -> None:
        self._has_failed = True
        self._on_failure(error)

    def _call(
        self, wrapper: Callable[..., Any], original: Any, /, *args: Any, **options: Any
    ) -> Any:
        if self._has_failed:
            return original(*args, **options)
        results, errors = [], []

        def watched(*given: Any, **named: Any) -> Any:
            try:
                result = original(*given, **named)
            except Exception as error:
                # A TypeError is the wrapper's fault if it did not pass on the call as it came.
                is_alike = len(given) == len(args) and named.keys() == options.keys()
                if is_alike or not isinstance(error, TypeError):
                    errors.append(error)
                raise
            if _are_same((*given, *named.values()), (*args, *options.values())):
                results.append(result)
            return result

        try:
            return wrapper(watched, *args, **options)
        except Exception as error:
            if any(error is own for own in errors):
                raise
            self.fail(error)
        finally:
            errors.clear()  # their tracebacks lead back here, and would keep the arguments alive
        return results[-1] if results else original(*args, **options)


def _are_same(some: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    return sorted(map(id, some)) == sorted(map(id, others))


def frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def calling_frame() -> FrameType:
    """Return the frame that called the wrapped function whose wrapper is running."""
    outer = frames()
    next(outer), next(outer)
    return next(frame for frame in outer if frame.f_code.co_filename != __file__)
