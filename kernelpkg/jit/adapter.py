"""What kernelpkg needs to know about a tool in order to serve its just-in-time compiles."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from kernelpkg.errors import HostError
from kernelpkg.model import codec, limits
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources


class NotCovered(HostError):
    """kernelpkg cannot build this module, so its tool must."""


class JitAdapter(NamedTuple):
    """One tool. A spec is the tool's own description of a library that it is about to compile."""

    tool: str  # its name, for messages
    name_of: Callable[[Any], str]  # a spec's module name
    describe: Callable[[Any, Settings], Sources]  # a spec as sources; may raise NotCovered
    has_own_build: Callable[[Any, Sources], bool] = lambda _spec, _sources: False
    # Whether the tool can load one library for each kind of GPU in a host.
    dispatches: Callable[[Any], bool] = lambda _spec: False
    arch_variable: str = "the tool's archs"  # what tells the tool which archs to compile for
    no_jit_variable: str = ""  # if this is set, the user has forbidden the tool to compile


def name_below(prefix: str, tools_name: str) -> str:
    """Return a valid module name. A name that had to be changed or cut gains a hash of itself."""
    name = prefix + re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", tools_name)
    if name != prefix + tools_name or len(name) > limits.NAME_LENGTH:
        return f"{name[: limits.NAME_LENGTH - 13]}-{codec.digest_of(tools_name)[:12]}"
    return name
