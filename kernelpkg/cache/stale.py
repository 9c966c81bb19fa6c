"""Tell a vendored bundle of earlier sources from one that is for another machine."""

import os
from contextlib import suppress
from pathlib import Path

from kernelpkg.cache.entry import DamagedError, open_entry, vendored_folders
from kernelpkg.errors import FormatError
from kernelpkg.host.probe import host_of
from kernelpkg.model import refs
from kernelpkg.model.arch import Arch
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.host import Target, why_not
from kernelpkg.model.identity import Absent, Inputs, recipe_differences, summarise
from kernelpkg.sources.local import Sources

_ANY_GPU = Arch(9, 0)


def current_bundles(sources: Sources) -> list[Bundle]:
    """Return a module's vendored bundles that are whole, and of these sources."""
    found = []
    for folder in vendored_folders(sources):
        with suppress(FormatError):
            entry = open_entry(folder)
            if not (other_sources(entry.bundle, sources) or entry.damage()):
                found.append(entry.bundle)
    return found


def why_stale(folder: Path, sources: Sources) -> str | None:
    """Return why no machine with these sources can use the bundle in `folder`, or None."""
    try:
        entry = open_entry(folder)
    except FormatError as error:  # unless it is damaged, a later release may have written it
        return error.message if isinstance(error, DamagedError) else None
    return other_sources(entry.bundle, sources) or entry.damage()


def other_sources(bundle: Bundle, sources: Sources) -> str | None:
    """Return how a bundle's sources differ from these, or None.

    A bundle for other software, such as another torch, read other packages' headers than those
    here. Then only the files of the module's own package count.
    """
    if bundle.name != sources.manifest.name:
        return f"it is a bundle of {bundle.name}"
    if bundle.key != sources.key:
        return summarise(recipe_differences(bundle.recipe, sources.recipe)) or "another recipe"
    inputs = bundle.inputs
    if why_not(bundle.kind, Target(), bundle.requires, host_of(_ANY_GPU)):
        inputs = _own(inputs, sources)
    return summarise(sources.differences(inputs)) or None


def _own(inputs: Inputs, sources: Sources) -> Inputs:
    own = sources.roots[refs.OWN]
    holders = {n for n, top in sources.roots.items() if os.path.commonpath([own, top]) == top}

    def is_own(ref: str) -> bool:
        return refs.split(ref)[0] in holders

    return Inputs(
        {ref: digest for ref, digest in inputs.files.items() if is_own(ref)},
        tuple(Absent(tuple(filter(is_own, a.folders)), a.names) for a in inputs.absent),
    )
