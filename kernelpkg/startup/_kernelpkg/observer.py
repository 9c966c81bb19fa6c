"""Report what this process compiles to the `record` or `run` that started it.

They talk through the journal:

    plan.json      what to watch; written by `record` or `run`
    observed/PID   a line of JSON for each event
    requests/ID    a folder to seed; the file is removed when that is done
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from .compilers import compile_in
from .imports import after_import, before_import

PLAN, OBSERVED, REQUESTS = "plan.json", "observed", "requests"

_BUILD_TOOLS = ("ninja", "make", "cmake")
_NOT_CALLERS = ("subprocess", "asyncio", __name__)


class _Call:
    """A call of a timed function that has not returned."""

    def __init__(self, may_hit: bool) -> None:
        self.may_hit = may_hit
        self.has_missed = False
        self.inner_seconds = 0.0


class Observer:
    """An adapter's hooks are given this, to wrap their tool's functions and to note events."""

    def __init__(self, journal: str, plan: dict[str, Any]) -> None:
        self._journal = journal
        self._plan = plan
        self._followed = set(map(tuple, plan["placed"].items()))
        self._thread = threading.local()

    def note(self, kind: str, **fields: object) -> None:
        """Append an event to the journal, if the journal is still there."""
        path = f"{self._journal}/{OBSERVED}/{os.getpid()}"
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make calls of `owner.name` go to `wrapper(original, *arguments)`."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def function(*args: Any, **options: Any) -> Any:
            return wrapper(original, *args, **options)

        is_static = isinstance(vars(owner).get(name), staticmethod)
        setattr(owner, name, staticmethod(function) if is_static else function)

    def time(
        self,
        owner: Any,
        name: str,
        tool: str,
        verb: str,
        subject: Callable[..., object],
        may_hit: bool = False,
    ) -> None:
        """Note each call of `owner.name` as work, with its seconds less those of nested work.

        `subject` is given the call's positional arguments, and says what is compiled, tuned or
        fetched. With `may_hit`, a call is a hit unless it starts a compiler or calls `miss`.
        """

        def timed(original: Any, /, *args: Any, **options: Any) -> Any:
            work = {"id": os.urandom(8).hex(), "tool": tool, "verb": verb, "what": name}
            with contextlib.suppress(Exception):  # another release may pass other arguments
                work["what"] = str(subject(*args))
            if not may_hit:  # in case the process is stopped before the call returns
                self.note("work", **work, seconds=0)
            calls = self._calls()
            calls.append(call := _Call(may_hit))
            began = time.monotonic()
            try:
                return original(*args, **options)
            finally:
                seconds = time.monotonic() - began
                calls.pop()
                if calls:
                    calls[-1].inner_seconds += seconds
                if call.has_missed or not may_hit:
                    self.note("work", **work, seconds=seconds - call.inner_seconds)
                else:
                    self.note("hit", tool=tool)

        self.wrap(owner, name, timed)

    def miss(self) -> bool:
        """Mark the innermost timed call as a miss. Return False unless it was one that may hit."""
        calls = [call for call in self._calls()[-1:] if call.may_hit]
        for call in calls:
            call.has_missed = True
        return bool(calls)

    def follow(self, variable: str, value: str) -> None:
        """Have a cache's new folder seeded and watched, and wait until it is."""
        if value and variable in self._plan["variables"]:
            value = os.path.expanduser(value)
            temporary = self._plan["variables"][variable]
            if (variable, value) not in self._followed and not any(
                frame.f_code.co_name in temporary for frame in _frames()
            ):
                self._ask(variable=variable, value=value)
                self._followed.add((variable, value))

    def install(self) -> None:
        """Carry out the plan in this process."""
        for module, variables in self._plan["withdrawn"].items():
            before_import(module, functools.partial(self._withdraw, variables))
        self.wrap(type(os.environ), "setdefault", self._setdefault)
        for module, hook in self._plan["hooks"]:
            after_import(module, functools.partial(self._run_hook, module, hook))
        for module in self._plan["gates"]:
            after_import(module, self._ask)
        after_import("subprocess", self._watch_subprocesses)
        self.wrap(os, "putenv", self._putenv)
        for variable in self._plan["variables"]:
            self.follow(variable, os.environ.get(variable, ""))
        if any(os.environ.get(name) != value for name, value in self._plan["home"].items()):
            self._follow_own_defaults()

    def _calls(self) -> list[_Call]:
        calls: list[_Call] = vars(self._thread).setdefault("calls", [])
        return calls

    def _ask(self, **request: str) -> None:
        """Wait until the request has been handled, or until no one is left to handle it."""
        path = f"{self._journal}/{REQUESTS}/{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            with open(f"{path}.tmp", "w") as file:
                json.dump({**request, "cwd": os.getcwd()}, file)
            os.rename(f"{path}.tmp", path)
            while os.path.exists(path) and os.path.exists(f"/proc/{self._plan['pid']}/cwd"):
                time.sleep(0.002)

    def _withdraw(self, variables: list[str]) -> None:
        """Unset those of the variables that `run` set to a default, so that others may set them."""
        for variable in set(variables).intersection(self._plan["defaults"]):
            if os.environ.get(variable) == self._plan["placed"][variable]:
                del os.environ[variable]

    def _setdefault(self, original: Any, environ: Any, key: Any, value: Any) -> Any:
        self._withdraw([key])
        return original(environ, key, value)

    def _follow_own_defaults(self) -> None:
        """Move the default folders with this process's home, which is not that of `run`."""
        with contextlib.suppress(ImportError):
            for adapter in importlib.import_module("kernelpkg.adapters.caches").ADAPTERS:
                variable, folder = adapter.variable, os.path.expanduser(adapter.default())
                if variable in self._plan["defaults"]:
                    if os.environ.get(variable) == self._plan["placed"][variable]:
                        os.environ[variable] = folder
                    self.follow(variable, os.environ.get(variable) or folder)
                    self._plan["placed"][variable] = folder

    def _run_hook(self, module: str, hook: str) -> None:
        adapter, _, function = hook.partition(":")
        try:
            getattr(importlib.import_module(adapter), function)(self, sys.modules[module])
        except Exception as error:  # no kernelpkg here, or a release that the hook does not fit
            self.note("unhooked", module=module, reason=str(error))

    def _putenv(self, original: Any, name: str | bytes, value: str | bytes) -> None:
        original(name, value)
        variable, text = os.fsdecode(name), os.fsdecode(value)
        self.follow(variable, text)
        if self._plan["recording"] and os.environ.get(variable) != text:  # it may be a secret
            self.note("variable", assignment=f"{variable}={text}")

    def _watch_subprocesses(self) -> None:
        self.wrap(sys.modules["subprocess"].Popen, "__init__", self._popen)

    def _popen(self, original: Any, process: Any, /, *args: Any, **options: Any) -> None:
        """Note each compiler and build tool that starts, with the function that started it."""
        for name, value in (options.get("env") or {}).items():
            self.follow(os.fsdecode(name), os.fsdecode(value))
        original(process, *args, **options)
        words = process.args if isinstance(process.args, (list, tuple)) else []
        argv = list(map(os.fsdecode, words))
        found = compile_in(argv)
        if found or (argv and os.path.basename(argv[0]) in _BUILD_TOOLS):
            self.note("spawn", pid=process.pid, compile=found, caller=_caller(), timed=self.miss())


def start(journal: str) -> None:
    """Observe this process, unless it has outlived its command or cannot read the journal."""
    try:
        with open(f"{journal}/{PLAN}") as file:
            plan = json.load(file)
    except OSError:
        return
    Observer(journal, plan).install()


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _caller() -> str:
    """Return the name of the function that called `subprocess`, with its module or script."""
    for frame in _frames():
        module = frame.f_globals.get("__name__", "")
        if module == "__main__":
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if not module.startswith(_NOT_CALLERS):
            return f"{module}.{frame.f_code.co_name}"
    return ""
