"""Copy a recording's entries into a tool's folder, without disturbing those that it has."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kernelpkg import log
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.folder import SEEDED_NS, Folder, walk
from kernelpkg.files import unique_name, writing_to


def seed(folder: Folder, files: Mapping[str, Path], from_bundle: bool = True) -> None:
    """Add the entries that `folder` lacks, and replace those that are damaged.

    They are copies and not links, so that a tool which edits one cannot edit a bundle.
    """
    adapter = folder.adapter
    with writing_to(folder.path):
        draft = folder.path / f".{unique_name()}"
        try:
            for entry, members in by_entry(adapter, files).items():
                try:
                    wanted = {n: content_at(adapter, members[n], folder.path / n) for n in members}
                except ValueError as error:
                    log.warn_once(f"{adapter.name}: {entry} is not seeded: {error}")
                    continue
                if _seed_entry(folder, entry, wanted, draft) and from_bundle:
                    folder.seeded[entry] = list(wanted)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def link_files(source: Path, target: Path) -> None:
    """Make `target` show every file of `source` that it lacks, by symbolic links."""
    with writing_to(target):
        for name in walk(source):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (target / name).symlink_to(source / name)


def by_entry(adapter: CacheAdapter, files: Mapping[str, Path]) -> dict[str, dict[str, Path]]:
    """Group files by their entry."""
    entries: dict[str, dict[str, Path]] = {}
    for name, source in files.items():
        entries.setdefault(adapter.entry_of(name), {})[name] = source
    return entries


def content_at(adapter: CacheAdapter, source: Path, path: Path) -> bytes:
    """Return what the file `source` must hold when the tool reads it at `path`."""
    content = source.read_bytes()
    is_relocated = adapter.relocated and re.fullmatch(adapter.relocated, str(path))
    return adapter.relocate(content, str(path)) if is_relocated else content


def _seed_entry(folder: Folder, entry: str, wanted: Mapping[str, bytes], draft: Path) -> bool:
    """Write one entry if it is missing or damaged. Return True if it is now a seeded one."""
    found: dict[str, bytes] = {}
    ours = set()
    for name in wanted:
        with (
            suppress(FileNotFoundError, NotADirectoryError),
            open(folder.path / name, "rb") as file,
        ):
            found[name] = file.read()
            if os.fstat(file.fileno()).st_mtime_ns == SEEDED_NS:
                ours.add(name)
    unlike = [name for name in found if found[name] != wanted[name]]
    if not unlike and len(found) == len(wanted):
        return bool(ours)
    if any(_is_damaged(name, found[name], wanted[name]) for name in unlike):
        log.warn(f"{folder.adapter.name}: replaced the damaged entry {folder.path / entry}")
    elif unlike and (folder.adapter.is_tuning or not ours.issuperset(unlike)):
        folder.unlike_bundle.append(entry)
        return False
    _write_entry(folder, entry, wanted, draft)
    return True


def _is_damaged(name: str, found: bytes, wanted: bytes) -> bool:
    """Return True if a file is cut short, zeroed or no longer JSON, as a crash leaves one."""
    if wanted.startswith(found.rstrip(b"\0")):
        return True
    return name.endswith(".json") and _is_json(wanted) and not _is_json(found)


def _is_json(content: bytes) -> bool:
    try:
        json.loads(content)
    except ValueError:
        return False
    return True


def _write_entry(folder: Folder, entry: str, wanted: Mapping[str, bytes], draft: Path) -> None:
    """Make the entry appear by one rename or, in a folder that exists, one for each file."""
    for name, content in wanted.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(content)
        os.utime(draft / name, ns=(0, SEEDED_NS))
    (folder.path / entry).parent.mkdir(parents=True, exist_ok=True)
    try:
        (draft / entry).replace(folder.path / entry)
    except OSError:
        # The file that lists the others, or that marks them as complete, goes last.
        last = rf"{folder.adapter.relocated}|.*/\.[^/]+"
        for name in sorted(wanted, key=lambda name: bool(re.fullmatch(last, name))):
            (folder.path / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(folder.path / name)
