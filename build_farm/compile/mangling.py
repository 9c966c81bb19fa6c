"""Read the C++ names in symbols."""

import ctypes
from itertools import pairwise


def demangle(symbol: str) -> tuple[str, list[str]]:
    """Return a kernel's name and its parameters' types, or ("", []) if they cannot be read."""
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return "", []
    function.restype = ctypes.c_char_p
    text = (function(symbol.encode(), None, None, None) or b"").decode()
    text = text.replace("(anonymous namespace)::", "")
    depth, ends = 0, [len(text) - 1]
    for at in reversed(range(len(text))):  # from the end, since a template's arguments have ( too
        depth += (text[at] in ">)") - (text[at] in "<(")
        if not depth or (text[at] == "," and depth == 1):
            ends.insert(0, at)
        if not depth:
            break
    types = [text[start + 1 : end].strip() for start, end in pairwise(ends)]
    name = text[: ends[0]]
    if name.endswith(">"):  # only a template's symbol has its return type
        name = name[5:] if name.startswith("void ") else name.rpartition("::type ")[2]
    return name, list(filter(None, types))


def with_cast(symbol: str) -> str:
    """Return a kernel in C++, with the cast that tells it from its overloads, if it can be read."""
    name, types = demangle(symbol)
    return name and f"static_cast<void (*)({', '.join(types)})>({name})"
