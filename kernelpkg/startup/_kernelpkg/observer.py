"""Report what this process compiles to the `record` or `run` that started it.

They talk through the journal:

    plan.json      what to watch; written by `record` or `run`
    modules.json   the modules that `run` was given, and whether each is ready
    observed/PID   a line of JSON for each event
    requests/ID    a folder to seed
    said-HASH      a warning that one of the processes has printed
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
import zlib
from collections.abc import Callable
from typing import Any

from .calls import Patch, frames, wrap
from .compilers import compile_in
from .folders import Follower
from .imports import after_import

PLAN, MODULES, OBSERVED = "plan.json", "modules.json", "observed"

_BUILD_TOOLS = ("ninja", "make", "cmake")
_NOT_CALLERS = ("subprocess", "asyncio", f"{__package__}.")


class _Call:
    """A call of a timed function that has not returned."""

    def __init__(self, may_hit: bool) -> None:
        self.may_hit = may_hit
        self.has_missed = False
        self.inner_seconds = 0.0


class Observer:
    """An adapter's hooks are given this, to wrap their tool's functions and to note events."""

    def __init__(self, journal: str, plan: dict[str, Any]) -> None:
        self.folders = Follower(journal, plan)
        self._journal = journal
        self._plan = plan
        self._thread = threading.local()

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Make calls of `owner.name` go to `wrapper(original, *arguments)`, while the hook fits."""
        self._thread.patches[-1].wrap(owner, name, wrapper)

    def modules(self, wait: bool = True) -> dict[str, bool]:
        """Return the names of the modules that `run` was given, and whether each is ready.

        Without `wait`, none may be ready yet, and an APP's modules may not be listed.
        """
        if wait:
            self.folders.wait()
        with contextlib.suppress(OSError), open(f"{self._journal}/{MODULES}") as file:
            return dict(json.load(file))
        return {}

    def say_once(self, message: str, topic: str = "") -> None:
        """Print a warning, unless a process of this command has printed it, or one on its topic."""
        with contextlib.suppress(OSError, ValueError):
            key = zlib.crc32(ascii(topic or message).encode())
            open(f"{self._journal}/said-{key}", "x").close()
            text = "".join(c if c.isprintable() else " " for c in message)
            print(f"kernelpkg: warning: {text}", file=sys.stderr)

    def note(self, kind: str, **fields: object) -> None:
        """Append an event to the journal, if the journal is still there."""
        path = f"{self._journal}/{OBSERVED}/{os.getpid()}"
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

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

    def install(self) -> None:
        """Carry out the plan in this process."""
        self.folders.install()
        for module, hook in self._plan["hooks"]:
            after_import(module, functools.partial(self._run_hook, module, hook))
        after_import(
            "subprocess", lambda: wrap(sys.modules["subprocess"].Popen, "__init__", self._popen)
        )
        if self._plan["recording"]:
            wrap(os, "putenv", self._note_variable)

    def _calls(self) -> list[_Call]:
        calls: list[_Call] = vars(self._thread).setdefault("calls", [])
        return calls

    def _run_hook(self, module: str, hook: str) -> None:
        adapter, _, function = hook.partition(":")
        try:
            install = getattr(importlib.import_module(adapter), function)
        except Exception as error:  # this Python has no kernelpkg, or is too old for it
            self.note("unhooked", module=module, reason=str(error))
            return
        patches: list[Patch] = vars(self._thread).setdefault("patches", [])
        patches.append(Patch(functools.partial(self._step_aside, module)))
        try:
            install(self, sys.modules[module])
        except Exception as error:
            patches[-1].fail(error)
        finally:
            patches.pop()

    def _step_aside(self, module: str, error: Exception) -> None:
        self.note("unhooked", module=module, reason=str(error))
        package = module.partition(".")[0]
        self.say_once(
            f"this release of {package} is not understood, so {module} runs as it would alone "
            f"({type(error).__name__}: {error})",
            topic=module,
        )

    def _note_variable(self, original: Any, name: str | bytes, value: str | bytes) -> None:
        """Note a variable that Python sets. It may be a secret, which a recording must not hold."""
        original(name, value)
        if os.environ.get(variable := os.fsdecode(name)) != os.fsdecode(value):
            self.note("variable", assignment=f"{variable}={os.fsdecode(value)}")

    def _popen(self, original: Any, process: Any, /, *args: Any, **options: Any) -> None:
        """Note each compiler and build tool that starts, with the function that started it."""
        self.folders.follow_child(options.get("env") or {})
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


def _caller() -> str:
    """Return the name of the function that called `subprocess`, with its module or script."""
    for frame in frames():
        module = frame.f_globals.get("__name__", "")
        if module == "__main__":
            return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
        if not module.startswith(_NOT_CALLERS):
            return f"{module}.{frame.f_code.co_name}"
    return ""
