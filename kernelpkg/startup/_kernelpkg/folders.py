"""Have each folder that this process points a cache at seeded, before the tool looks in it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import time
from typing import Any

from .calls import frames, wrap
from .imports import after_import, before_import

REQUESTS = "requests"  # a folder of the journal; a request's file is removed when it is done


class Follower:
    """Follows the caches' variables. `plan` is what `Session.plan` returned."""

    def __init__(self, journal: str, plan: dict[str, Any]) -> None:
        self._journal = journal
        self._plan = plan
        self._placed: dict[str, str] = plan["placed"]
        self._followed = set(self._placed.items())

    def install(self) -> None:
        """Follow the variables as they are now, and whenever they change."""
        for module, variables in self._plan["withdrawn"].items():
            before_import(module, functools.partial(self._withdraw, variables))
        for module in self._plan["gates"]:
            after_import(module, self.wait)
        wrap(type(os.environ), "setdefault", self._setdefault)
        wrap(os, "putenv", self._putenv)
        for variable in self._placed:
            self.follow(variable, os.environ.get(variable, ""))
        if any(os.environ.get(name) != value for name, value in self._plan["home"].items()):
            self._move_defaults()

    def follow(self, variable: str, value: str) -> None:
        """Have a cache's new folder seeded and watched, and wait until it is."""
        if value and variable in self._placed:
            value = os.path.expanduser(value)
            temporary = self._plan["temporary_in"][variable]
            if (variable, value) not in self._followed and not any(
                frame.f_code.co_name in temporary for frame in frames()
            ):
                self._ask(variable=variable, value=value)
                self._followed.add((variable, value))

    def follow_child(self, environment: dict[Any, Any]) -> None:
        """Follow the variables of a process about to start, unless it has a journal of its own."""
        if environment.get("KERNELPKG_JOURNAL", self._journal) == self._journal:
            for name, value in environment.items():
                self.follow(os.fsdecode(name), os.fsdecode(value))

    def wait(self) -> None:
        """Wait until `run` has its modules, and has seeded the caches."""
        self._ask()

    def _ask(self, **request: str) -> None:
        """Wait until the request has been handled, or until no one is left to handle it."""
        path = f"{self._journal}/{REQUESTS}/{os.urandom(8).hex()}"
        with contextlib.suppress(OSError):
            with open(f"{path}.tmp", "w") as file:
                json.dump({**request, "cwd": os.getcwd()}, file)
            os.rename(f"{path}.tmp", path)
            while os.path.exists(path) and os.path.exists(f"/proc/{self._plan['pid']}/cwd"):
                time.sleep(0.002)

    def _is_at_default(self, variable: str) -> bool:
        """Return True if the variable is set only because `run` named the tool's default."""
        is_default = variable in self._plan["defaults"]
        return is_default and os.environ.get(variable) == self._placed[variable]

    def _withdraw(self, variables: list[str]) -> None:
        """Unset the variables that are at their default, so that an engine may set them."""
        for variable in filter(self._is_at_default, variables):
            del os.environ[variable]

    def _move_defaults(self) -> None:
        """Move the default folders to this process's home, which is not that of `run`."""
        with contextlib.suppress(ImportError):
            for adapter in importlib.import_module("kernelpkg.adapters.caches").ADAPTERS:
                variable, folder = adapter.variable, os.path.expanduser(adapter.default())
                if self._is_at_default(variable):
                    os.environ[variable] = self._placed[variable] = folder
                elif variable in self._plan["defaults"] and variable not in os.environ:
                    self.follow(variable, folder)

    def _setdefault(self, original: Any, environ: Any, key: Any, value: Any) -> Any:
        self._withdraw([key])
        return original(environ, key, value)

    def _putenv(self, original: Any, name: str | bytes, value: str | bytes) -> None:
        original(name, value)
        self.follow(os.fsdecode(name), os.fsdecode(value))
