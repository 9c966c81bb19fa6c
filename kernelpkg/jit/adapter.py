"""What kernelpkg needs to know about a tool in order to serve its just-in-time compiles."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kernelpkg.errors import HostError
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
