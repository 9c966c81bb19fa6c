"""Find the folder that `${NAME}` stands for, without importing the package."""

import os
import re
import sys
from collections.abc import Iterable, Iterator

from kernelpkg.errors import InputError
from kernelpkg.host.facts import package_folder


def package_folders(name: str) -> Iterator[str]:
    """Yield the real folders of a package such as `torch` or `nvidia.nvshmem`, the first first.

    Only a namespace package has several: a part in each folder that pip has installed one into.
    """
    top, *rest = name.split(".")
    if not all(map(str.isidentifier, (top, *rest))):
        return
    seen = set()
    for part in _parts(top):
        if (folder := os.path.realpath(os.path.join(part, *rest))) not in seen:
            seen.add(folder)
            if os.path.isdir(folder):
                yield folder


def package_root(name: str, texts: Iterable[str]) -> str:
    """Return the folder of `${name}`: the one that has the paths which `texts` name below it."""
    pattern = re.compile(rf"\$\{{{re.escape(name)}\}}/([^/,\"' ]+)")
    heads = {head for text in texts for head in pattern.findall(text)}
    held: dict[str, set[str]] = {}
    for folder in package_folders(name):
        held[folder] = {head for head in heads if os.path.exists(f"{folder}/{head}")}
        if held[folder] == heads:
            return folder
    if not held:
        raise InputError(
            f"${{{name}}} stands for the folder of the Python package {name}, "
            "which is not installed",
            "install the package, or ask for the module as name==version",
        )
    best = max(held, key=lambda folder: len(held[folder]))
    if elsewhere := set().union(*held.values()) - held[best]:
        raise InputError(
            f"${{{name}}} cannot stand for one folder: {min(elsewhere)} is not in {best}, "
            "but in another part of that namespace package",
            f"write ${{{name}.{min(elsewhere)}}} in place of ${{{name}}}/{min(elsewhere)}",
        )
    return best


def package_ref(path: str) -> str | None:
    """Return a real path as `${NAME}/...`, or None if it is in no package that Python finds."""
    for site in map(os.path.realpath, sys.path):
        name, _, rest = path.removeprefix(f"{site}/").partition("/")
        is_installed = "-packages/" in f"{site}/" or os.path.isfile(f"{site}/{name}/__init__.py")
        if is_installed and f"{site}/{name}" in package_folders(name):
            return f"${{{name}}}/{rest}"
    return None


def _parts(top: str) -> Iterator[str]:
    if (first := package_folder(top)) is None:
        return
    yield first
    # NVIDIA's wheels for CUDA 12 mark their namespace with an empty __init__.py.
    if top == "nvidia" or not os.path.isfile(f"{first}/__init__.py"):
        yield from (os.path.join(site, top) for site in sys.path)
