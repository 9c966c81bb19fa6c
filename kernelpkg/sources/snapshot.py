"""Copy the files that a build will read from a module's own folder, and leave the others."""

import os
from collections.abc import Iterable, Iterator, Sequence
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
    for folder in (own, *_search_path(sources)):
        if _is_within(folder, own) and os.path.isdir(folder):
            (target / os.path.relpath(folder, own)).mkdir(parents=True, exist_ok=True)
    for path in _scanned(sources, own):
        if (content := _content(path)) is not None:
            copy = target / os.path.relpath(path, own)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)


def own_inputs(sources: Sources) -> Iterator[str]:
    """Yield the paths of those same files, and of those that the module reaches by `../`."""
    if sources.manifest.kind == "files":
        return map(os.path.normpath, _of_own_root(sources, sources.named_files()))
    return _scanned(sources, "")


def _scanned(sources: Sources, top: str) -> Iterator[str]:
    """Yield each file below `top` that a build may reach from its own folder, before reading it."""
    manifest, own = sources.manifest, sources.roots[refs.OWN]
    flags = (*manifest.flags, *manifest.cxx_flags, *sum(manifest.source_flags.values(), ()))
    search = [folder for folder in _search_path(sources) if _is_within(folder, top)]
    named = (ref for ref in named_paths((*flags, *manifest.link_flags)) if "${" not in ref)
    pending = _of_own_root(sources, sources.digests)
    pending += _joined((own, *search), (*named, *scan_flags(flags).defined), top)
    if len(sources.roots) > 1:  # a package's headers may include these, and are too many to scan
        pending += (header for folder in search for header in _headers_in(folder))
    seen = set()
    while pending:
        if (path := os.path.normpath(pending.pop())) in seen or not _is_within(path, top):
            continue
        seen.add(path)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            yield path
            found = scan_includes(_content(path) or b"")
            tokens = found.included | found.tested | found.defined
            pending += _joined((os.path.dirname(path), *search), tokens, top)


def _search_path(sources: Sources) -> list[str]:
    manifest = sources.manifest
    return _of_own_root(sources, (*manifest.include_dirs, *manifest.system_include_dirs))


def _of_own_root(sources: Sources, named: Iterable[str]) -> list[str]:
    return [sources.locate(ref) for ref in named if refs.split(ref)[0] == refs.OWN]


def _joined(folders: Sequence[str], tokens: Iterable[str], top: str = "") -> Iterator[str]:
    """Yield each name in each folder. An absolute name counts only with a `top` to hold it."""
    names = (token.strip('<>"') for token in tokens)
    names = (name for name in names if top or not os.path.isabs(name))
    return (os.path.join(folder, name) for name in names for folder in folders)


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
