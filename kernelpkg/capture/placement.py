"""Choose the folder that each cache is in while a command runs."""

import os
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.capture.adapter import CacheAdapter


class Place(NamedTuple):
    folder: Path
    is_private: bool = False  # it lasts for one command
    is_default: bool = False  # the variable was unset, and this is the tool's own choice
    starts_from: tuple[Path, ...] = ()  # folders whose files a private one must show


def place(adapter: CacheAdapter, work: Path, recording: bool, cleanup: ExitStack) -> Place:
    """Return the folder for the adapter's variable.

    `run` leaves a cache where the tool keeps it, so that the command has the hits it would have
    alone. `record` needs an empty one, or the recording would lack what was cached already.
    """
    chosen = os.environ.get(adapter.variable)
    own = Path(adapter.folder_in(chosen or adapter.default()))
    has_home = bool(chosen) or own.is_absolute()
    own = own.absolute()
    starts_empty = recording and adapter.placement in ("usual", "private")
    stays = not starts_empty and has_home and bool(chosen or adapter.placement != "private")
    if adapter.placement == "fixed" or (stays and _make_writable(own, cleanup)):
        return Place(own, is_default=not chosen)
    (private := work / "caches" / adapter.variable).mkdir(parents=True)
    return Place(private, True, starts_from=() if starts_empty else (own, *adapter.also_in()))


def _make_writable(folder: Path, cleanup: ExitStack) -> bool:
    """Make a folder, and return whether it can be written. One that stays empty is removed."""
    try:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir(exist_ok=True)
            cleanup.callback(_remove_if_empty, missing)
        tempfile.TemporaryFile(dir=folder, prefix=".").close()
    except OSError:
        return False
    return True


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
