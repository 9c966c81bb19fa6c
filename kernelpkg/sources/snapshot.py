"""Copy the files that a build will read from a module's own folder, and leave the others."""

import os
from collections.abc import Iterator
from pathlib import Path

from kernelpkg.model import refs
from kernelpkg.model.flags import named_paths
from kernelpkg.sources.includes import scan_flags, scan_includes
from kernelpkg.sources.local import Sources

_HEADERS = (".h", ".hh", ".hpp", ".cuh", ".inc", ".inl")


def copy_own_inputs(sources: Sources, target: Path) -> None:
    """Copy the files that the manifest names, and all that they may include, into `target`.

    Only a compiler knows every input, such as a header whose name a macro puts together. So a
    build that fails in the copy must be tried again in the original.
    """
    if (own := sources.roots.get(refs.OWN)) is None:
        return
    manifest = sources.manifest
    flags = (*manifest.flags, *manifest.cxx_flags, *sum(manifest.source_flags.values(), ()))
    search = [*map(sources.locate, (*manifest.include_dirs, *manifest.system_include_dirs))]
    search = [folder for folder in search if _is_within(folder, own)]
    named = (ref for ref in named_paths((*flags, *manifest.link_flags)) if "${" not in ref)
    by_flags = [*named, *(token.strip('<>"') for token in scan_flags(flags).defined)]
    pending = [*map(sources.locate, sources.digests)]
    pending += (os.path.join(folder, name) for folder in (own, *search) for name in by_flags)
    if len(sources.roots) > 1:  # a package's headers may include these, and are too many to scan
        pending += (header for folder in search for header in _headers_in(folder))
    for folder in filter(os.path.isdir, (own, *search)):
        (target / os.path.relpath(folder, own)).mkdir(parents=True, exist_ok=True)
    seen = set()
    while pending:
        if (path := os.path.normpath(pending.pop())) in seen or not _is_within(path, own):
            continue
        seen.add(path)
        if (content := _content(path)) is None:
            continue
        copy = target / os.path.relpath(path, own)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content)
        found = scan_includes(content)
        for token in found.included | found.tested | found.defined:
            folders = (os.path.dirname(path), *search)
            pending += (os.path.join(folder, token.strip('<>"')) for folder in folders)


def _is_within(path: str, top: str) -> bool:
    return f"{os.path.normpath(path)}/".startswith(f"{top}/")


def _headers_in(top: str) -> Iterator[str]:
    for folder, subfolders, files in os.walk(top):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (f"{folder}/{name}" for name in files if name.endswith(_HEADERS))


def _content(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else None
    except OSError:
        return None
