"""Read the C++ names in symbols."""

import ctypes
from itertools import pairwise


def is_mangled(symbol: str) -> bool:
    return symbol.startswith("_Z")


def spelled_out(symbol: str) -> str:
    """Return all that a symbol says, in C++. One that cannot be read stays as it is."""
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return symbol
    function.restype = ctypes.c_char_p
    text = function(symbol.encode(), None, None, None) if is_mangled(symbol) else None
    return text.decode() if text else symbol


def demangle(symbol: str) -> tuple[str, list[str]]:
    """Return a kernel's name and its parameters' types. A symbol that hides them gives no types."""
    text = spelled_out(symbol).replace("(anonymous namespace)::", "")
    if text == symbol:
        return symbol, []
    rounds, angles, ends = 0, 0, [len(text) - 1]
    for at in reversed(range(len(text))):  # from the end, since a template's arguments have ( too
        rounds += (text[at] == ")") - (text[at] == "(")
        angles += (text[at] == ">") - (text[at] == "<")  # an operator upsets this, but not the name
        if not rounds or (text[at], rounds, angles) == (",", 1, 0):
            ends.insert(0, at)
        if not rounds:
            break
    types = [text[start + 1 : end].strip() for start, end in pairwise(ends)]
    name = text[: ends[0]]
    if name.endswith(">"):  # only a template's symbol has its return type
        name = name[5:] if name.startswith("void ") else name.rpartition("::type ")[2]
    return name, list(filter(None, types))


def with_cast(symbol: str) -> str:
    """Return a kernel in C++, with the cast that tells it from its overloads, if it can be read."""
    name, types = demangle(symbol)
    return name if name == symbol else f"static_cast<void (*)({', '.join(types)})>({name})"
