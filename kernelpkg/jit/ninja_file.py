"""Read the build.ninja in which tvm-ffi, SGLang or torch describes one library. No I/O."""

import re
from pathlib import PurePath
from typing import NamedTuple

from kernelpkg.jit.adapter import NotCovered

# The commands that the farm reproduces, with quotes removed. `flags` is the variable of the flags.
# The variable `more` must be empty.
_DEPFILE = r"(?:-M?MD -MF|--generate-dependencies-with-compile --dependency-output) \$out\.d"
_COMPILE = rf" +(?:{_DEPFILE} )?\$(?P<flags>\w+) -c \$in -o \$out(?: \$(?P<more>\w+))?"
_COMMANDS = {
    "cxx": rf"\$cxx{_COMPILE}",
    "cuda": rf"\$nvcc{_COMPILE}",
    "link": r"\$cxx \$in \$(?P<flags>\w+) -o \$out(?P<more>)",
}
_STEP = re.compile(r"^build (.+?): (\w+) (.*)(\n )?", re.M)
_SUFFIXES = {"cxx": (".cc", ".cpp", ".cxx"), "cuda": (".cu",)}


class Build(NamedTuple):
    sources: tuple[str, ...]
    flags: dict[str, str]  # as shell text, for each of "cxx", "cuda" and "link" that is run
    nvcc: str  # its path, or empty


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
    for compiler in ("cxx", "nvcc"):
        if " -" in variables.get(compiler, ""):
            raise NotCovered(f"{compiler.upper()} has flags in it")
    for output, rule, given, has_variables in _STEP.findall(text):
        kind, match = _recognised(commands.get(rule, "").replace('"', ""))
        if not match or has_variables or variables.get(match["more"]):
            raise NotCovered(f"its build has a step that kernelpkg does not know: {rule}")
        own = _unescaped(variables.get(match["flags"], ""))
        if flags.setdefault(kind, own) != own:
            raise NotCovered("its sources have different flags")
        if kind == "link":
            if set(given.split()) != objects:
                raise NotCovered("it links an object file that it does not compile")
        else:
            objects.add(output)
            sources.append(source := _unescaped(given))
            if PurePath(source).suffix not in _SUFFIXES[kind]:
                raise NotCovered(f"the suffix of {source} does not name its language")
    if not sources or "link" not in flags:
        raise NotCovered("its build makes no shared library")
    return Build(tuple(sources), flags, variables.get("nvcc", "").rpartition("cache ")[2])


def _recognised(command: str) -> tuple[str, re.Match[str] | None]:
    matches = ((kind, re.fullmatch(pattern, command)) for kind, pattern in _COMMANDS.items())
    return next(((kind, match) for kind, match in matches if match), ("", None))


def _unescaped(text: str) -> str:
    """Return a value of ninja's with `$:` and `$ ` resolved."""
    if re.search(r"\$(?![: ])|`", text):
        raise NotCovered(f"ninja or the shell would expand {text!r}")
    return re.sub(r"\$([: ])", r"\1", text)
