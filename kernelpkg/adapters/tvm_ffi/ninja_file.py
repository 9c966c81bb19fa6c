"""Read the build.ninja that tvm-ffi writes. No I/O."""

import re
from pathlib import PurePath
from typing import NamedTuple

from kernelpkg.jit.adapter import NotCovered

# The commands of tvm-ffi 0.1.9 to 0.1.16. With any other, the build might differ from the farm's.
_COMMANDS = {
    "compile": r"\$cxx -MMD -MF \$out\.d \$(?P<flags>\w+) -c \$in -o \$out",
    "compile_cuda": r"\$nvcc +--generate-dependencies-with-compile --dependency-output \$out\.d "
    r"\$(?P<flags>\w+) -c \$in -o \$out",
    "link": r"\$cxx \$in \$(?P<flags>\w+) -o \$out",
}
_STEP = re.compile(r"^build (.+?): (\w+) (.*)(\n )?", re.M)
_SUFFIXES = {"compile": (".cc", ".cpp", ".cxx"), "compile_cuda": (".cu",)}


class Build(NamedTuple):
    sources: tuple[str, ...]
    flags: dict[str, str]  # as shell text, by the name of each rule that is used
    nvcc: str


def library_name(text: str) -> str:
    """Return the name of the library, without its `.so`."""
    match = re.search(r"^default (.+)\.so$", text, re.M)
    return match[1] if match else "unnamed"


def read_build(text: str) -> Build:
    """Return what ninja would compile and link, or raise NotCovered."""
    variables = dict(re.findall(r"^(\w+) = (.*)$", text, re.M))
    commands = dict(re.findall(r"^rule (\w+)\n(?: .*\n)*?  command = (.*)$", text, re.M))
    sources: list[str] = []
    flags: dict[str, str] = {}
    objects: set[str] = set()
    if " -" in variables.get("cxx", ""):
        raise NotCovered("CXX has flags in it")
    for output, rule, given, has_variables in _STEP.findall(text):
        match = rule in _COMMANDS and re.fullmatch(_COMMANDS[rule], commands.get(rule, ""))
        if not match or has_variables:
            raise NotCovered(f"its build has a step that kernelpkg does not know: {rule}")
        flags[rule] = _unescaped(variables.get(match["flags"], ""))
        if rule == "link":
            if set(given.split()) != objects:
                raise NotCovered("it links an object file that it does not compile")
        else:
            objects.add(output)
            sources.append(source := _unescaped(given))
            if PurePath(source).suffix not in _SUFFIXES[rule]:
                raise NotCovered(f"the suffix of {source} does not name its language")
    if not sources or "link" not in flags:
        raise NotCovered("its build makes no shared library")
    return Build(tuple(sources), flags, variables.get("nvcc", ""))


def _unescaped(text: str) -> str:
    """Return a value of ninja's with `$:` and `$ ` resolved."""
    if re.search(r"\$(?![: ])|`", text):
        raise NotCovered(f"ninja or the shell would expand {text!r}")
    return re.sub(r"\$([: ])", r"\1", text)
