"""Paths that mean the same on every machine.

A *ref* is a path that is relative to a named root:

    include/factor.cuh              the module's own folder, the root named "."
    ${flashinfer}/data/csrc/a.cu    the folder of the Python package `flashinfer`
    ${nvidia.nvshmem}/lib           the same, for a part of a namespace package
    ${1}/util.h                     the first outside folder that the manifest names absolutely
    /opt/include/util.h             no root: a source includes it by this absolute path

`..` is never folded away, because it means something else after a symlink.
"""

import re
from collections.abc import Mapping

from kernelpkg.errors import InputError

OWN = "."
Roots = Mapping[str, str]

_ROOT = re.compile(r"\$\{(\.|\w+(?:\.\w+)*)\}")


def tidy(path: str) -> str:
    """Drop the `.` segments and the doubled and trailing slashes."""
    segments = "/".join(part for part in path.split("/") if part not in ("", "."))
    return f"/{segments}" if path.startswith("/") else segments or "."


def join(folder: str, name: str) -> str:
    return tidy(name if name.startswith("/") else f"{folder}/{name}")


def parent(ref: str) -> str:
    return ref.rpartition("/")[0] or ("/" if ref.startswith("/") else ".")


def split(ref: str) -> tuple[str | None, str]:
    """Return the name of a ref's root (None for an absolute path), and the path below it."""
    if ref.startswith("${"):
        name, _, rest = ref[2:].partition("}")
        return name, rest[1:] or "."
    return None if ref.startswith("/") else OWN, ref


def locate(ref: str, roots: Roots) -> str:
    """Return the local path of `ref`."""
    name, rest = split(ref)
    if name is None:
        return ref
    root = _root(name, roots)
    return root if rest == "." else f"{root}/{rest}"


def to_ref(path: str, roots: Roots) -> str:
    """Return the ref of a local path, relative to the deepest root that holds it."""
    path = tidy(path)
    for name, root in _deepest_first(roots):
        if f"{path}/".startswith(f"{root}/"):
            return tidy(("." if name == OWN else f"${{{name}}}") + path[len(root) :])
    return path


def roots_in(text: str) -> list[str]:
    return _ROOT.findall(text)


def expand(flag: str, roots: Roots) -> str:
    """Replace each `${root}` in a flag with its folder."""
    return _ROOT.sub(lambda match: _root(match[1], roots), flag)


def contract(flag: str, roots: Roots) -> str:
    """Replace each root's folder in a flag with `${root}`."""
    for name, root in _deepest_first(roots):
        if root in flag:
            pattern = rf"(^|^-\w|[=,\"' ]){re.escape(root)}(?![^/\"',])"
            flag = re.sub(pattern, rf"\g<1>${{{name}}}", flag)
    return flag


def _deepest_first(roots: Roots) -> list[tuple[str, str]]:
    return sorted(roots.items(), key=lambda item: -len(item[1]))


def _root(name: str, roots: Roots) -> str:
    if name not in roots:
        raise InputError(f"the module has no root named ${{{name}}}")
    return roots[name]
