"""The folders that tools keep their caches in when no variable names one."""

import getpass
import os
import tempfile
from collections.abc import Callable

NO_TOOLKIT = "/usr/local/cuda"  # lets a tool describe a build in a pod that has no toolkit


def in_home(path: str) -> Callable[[], str]:
    """Return a function that gives a folder below the home folder."""
    return lambda: f"~/{path}"


def in_temp(path: str) -> Callable[[], str]:
    """Return a function that gives a folder below TMPDIR. `{user}` stands for the user's name."""
    return lambda: f"{tempfile.gettempdir()}/{path.format(user=_user())}"


def xdg_cache() -> str:
    return os.environ.get("XDG_CACHE_HOME", "~/.cache")


def sglang_root() -> str:
    return "~/.cache/sglang"


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"  # as Inductor names a user with no passwd entry
