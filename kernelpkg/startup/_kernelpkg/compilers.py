"""Tell from a command line whether it compiles."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

# With or without a target's prefix and a version's suffix, as in x86_64-linux-gnu-g++-12.
_COMPILER = re.compile(
    r"(?:[\w.]+-)*(?:nvcc|ptxas(?:-\w+)?|cicc|tileiras|nvc|nvc\+\+|hipcc|gcc|g\+\+|cc|c\+\+|cc1|cc1plus"
    r"|clang|clang\+\+|icx|icpx|llc|gfortran|rustc)(?:-[\d.]+)?"
)
_SOURCE = re.compile(r"[^-].*\.(?:c|cc|cpp|cxx|cu|ptx|ll|bc|i|ii|h|hpp|f|f90|rs|bytecode)")
_NOT_COMPILING = frozenset({"-E", "-M", "-MM", "--preprocess", "--dryrun", "-dryrun", "-###"})
_UNNAMED_INPUT = ("-x", "@", "--options-file", "-optf")


class Compile(NamedTuple):
    compiler: str
    source: str  # its path, or empty if the command line does not give one


def compile_in(argv: Sequence[str]) -> Compile | None:
    """Return the compile that `argv` runs, or None.

    Tools that have a hit still run their compiler, to ask its version, to preprocess or to find a
    library. Those calls are not compiles.
    """
    program = os.path.basename(argv[0]) if argv else ""
    if not _COMPILER.fullmatch(program) or _NOT_COMPILING.intersection(argv):
        return None
    sources = [word for word in argv[1:] if _SOURCE.fullmatch(word)]
    if sources or any(word.startswith(_UNNAMED_INPUT) for word in argv[1:]):
        return Compile(program, sources[-1] if sources else "")
    return None
