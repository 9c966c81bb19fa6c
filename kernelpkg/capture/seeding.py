"""Copy a recording's entries into a tool's folder, without disturbing those that it has."""

import functools
import os
import re
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

from kernelpkg import log
from kernelpkg.capture.entries import Members, by_entry, stage
from kernelpkg.capture.folder import Folder
from kernelpkg.capture.forks import in_shares
from kernelpkg.capture.room import Room
from kernelpkg.capture.temporary import DRAFT, sweep, temporary_folder
from kernelpkg.files import list_folder, writing_to

_FILES_FOR_A_PROCESS = 500  # fewer are copied in the time that a fork takes


def seed(folder: Folder, files: Members, room: Room, from_bundle: bool = True) -> None:
    """Add the entries that `folder` lacks, and replace those that are damaged.

    They are copies and not links, so that a tool which edits one cannot edit a bundle. None
    appears until all are copied, so a full disk or a damaged bundle leaves the folder as it was.
    """
    if not (entries := by_entry(folder.adapter, files)):
        return
    with writing_to(folder.path):
        folder.path.mkdir(parents=True, exist_ok=True)
    sweep(folder.path, DRAFT)
    there = _existing(folder.path, entries)
    if sizes := [file.size for e in entries.keys() - there for _, file in entries[e].values()]:
        room.require(folder.path, sizes)
    with room.filling(folder.path), ExitStack() as cleanup:
        draft = Path(os.devnull)
        with suppress(*() if sizes else [OSError]):  # a folder that has them all may be read-only
            draft = cleanup.enter_context(temporary_folder(folder.path, DRAFT))
        shares = in_shares(
            functools.partial(stage, folder.adapter, str(folder.path), str(draft)),
            [(entry, members, entry in there) for entry, members in entries.items()],
            least=max(1, _FILES_FOR_A_PROCESS * len(entries) // len(files)),
        )
        copied = {entry: list(entries[entry]) for share in shares for entry in share.copied}
        folder.added |= copied.keys() - there
        if copied:
            _publish(str(draft), folder, "")
    for share in shares:
        for warning in share.warnings:
            log.warn_once(warning)
        folder.unlike_bundle += share.unlike
        if from_bundle:
            folder.seeded |= {entry: list(entries[entry]) for entry in share.kept}
    if from_bundle:
        folder.seeded |= copied


def unseed(folder: Folder) -> None:
    """Remove the entries that `seed` has added to a folder, to give their space back."""
    with suppress(OSError), temporary_folder(folder.path, DRAFT) as trash:
        for number, entry in enumerate(folder.added):
            with suppress(OSError):
                (folder.path / entry).rename(trash / str(number))  # no reader sees half of it
                for parent in Path(entry).parents[:-1]:
                    (folder.path / parent).rmdir()
    folder.seeded = {e: names for e, names in folder.seeded.items() if e not in folder.added}
    folder.added.clear()


def link_files(source: Path, target: Path) -> None:
    """Make `target` show every file of `source` that it lacks, by symbolic links."""
    with writing_to(target):
        for folder, _, names in os.walk(source):
            inside = f"{target}{folder.removeprefix(str(source))}"
            if names:
                os.makedirs(inside, exist_ok=True)
            for name in names:
                with suppress(FileExistsError):
                    os.symlink(f"{folder}/{name}", f"{inside}/{name}")


def _existing(top: Path, entries: Collection[str]) -> set[str]:
    """Return the entries by whose name `top` has something. A listing spares most `stat` calls."""
    names = {*list_folder(top), ""}
    return {e for e in entries if e.partition("/")[0] in names and os.path.lexists(f"{top}/{e}")}


def _publish(draft: str, folder: Folder, inside: str) -> None:
    """Move what the draft has at `inside`, which is empty or ends in /, into the tool's folder.

    Each subfolder that is new appears by one rename, however many entries it holds.
    """
    last = re.compile(rf"{folder.adapter.relocated}|.*/\.[^/]+")
    # The file that lists the others, or that marks them as complete, goes last.
    names = sorted(os.listdir(f"{draft}/{inside}"), key=lambda n: bool(last.fullmatch(inside + n)))
    for name in (inside + name for name in names):
        try:
            os.replace(f"{draft}/{name}", f"{folder.path}/{name}")
        except OSError:
            if not os.path.isdir(f"{folder.path}/{name}"):
                raise
            _publish(draft, folder, f"{name}/")
