"""Get a module ready for `build --vendor`, and check that a wheel can carry its files."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from kernelpkg import log, writable
from kernelpkg.errors import InputError
from kernelpkg.files import make_folder, writing_to
from kernelpkg.model import refs
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.identity import summarise
from kernelpkg.sources.find import Spec
from kernelpkg.sources.local import Sources, bind


def as_shipped(spec: Spec) -> Spec:
    """Make a module's folder of bundles, and return the module as it is then read.

    With that folder, a `files` module leaves out the __pycache__ folders that pip adds to.
    """
    sources = sources_to_vendor(spec)
    writable.check_folder(top := Path(sources.vendored))
    with writing_to(top):
        make_folder(top)
    return spec._replace(sources=bind(sources.manifest, sources.roots, sources.vendored))


def sources_to_vendor(spec: Spec) -> Sources:
    """Return a module's sources, or raise if no manifest file gives them."""
    if not (spec.sources and spec.sources.vendored):
        raise InputError(f"{spec} has no folder to vendor its bundles in", "name a manifest")
    return spec.sources


def warn_of_what_wheels_lose(sources: Sources, bundle: Bundle) -> None:
    """Warn if a build read files that its package, once installed, may lack."""
    if notes := list(dict.fromkeys(_at_risk(sources, bundle))):
        log.warn_once(
            f"{bundle.name} is a miss wherever a file of its build is missing: {summarise(notes)}"
        )


def _at_risk(sources: Sources, bundle: Bundle) -> Iterator[str]:
    """Yield a note on each of a build's files that an installed package may lack."""
    own, package = sources.roots[refs.OWN], _package_of(sources.roots[refs.OWN])
    for ref in (*sources.named_files(), *bundle.inputs.files):
        root, path = refs.split(ref)[0], sources.locate(ref)
        if root is None or root.isdecimal():
            yield f"{path} is named by its path on this machine"
        elif root != refs.OWN:
            continue
        elif package and not os.path.normpath(path).startswith(f"{package}/"):
            yield f"{ref} is outside the package {package}"
        elif any(part.startswith(".") and part != ".." for part in ref.split("/")):
            yield f"{ref} is hidden, so a package-data pattern skips it"
        elif os.path.realpath(os.path.dirname(path)) != os.path.normpath(f"{own}/{ref}/.."):
            yield f"{ref} is reached through a linked folder, which a wheel may leave out"


def _package_of(folder: str) -> Path | None:
    """Return the outermost Python package that holds `folder`, if there is one."""
    with suppress(OSError):
        holders = [top for top in Path(folder, "-").parents if (top / "__init__.py").is_file()]
        return holders[-1] if holders else None
    return None
