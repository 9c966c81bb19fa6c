"""Choose the folder that each cache is in while a command runs."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache import scratch
from kernelpkg.cache.layers import Cache
from kernelpkg.capture.adapter import JOURNAL_PREFIX, CacheAdapter
from kernelpkg.capture.temporary import sweep, temporary_folder
from kernelpkg.files import writing_to
from kernelpkg.runtime.queue import remove_abandoned
from kernelpkg.settings import Settings

_RUNS = "runs"  # in the cache, for the private folders when TMPDIR will not do


class Place(NamedTuple):
    folder: Path
    is_private: bool = False  # it lasts for one command
    is_default: bool = False  # the variable was unset, and this is the tool's own choice
    starts_from: tuple[Path, ...] = ()  # folders whose files a private one must show


def work_folder(settings: Settings, cleanup: ExitStack) -> Path:
    """Make a command's private folder, after removing what killed commands left behind."""
    cache = Cache(settings)
    for layer in cache.own_layers:
        sweep(layer / _RUNS, JOURNAL_PREFIX)
        remove_abandoned(layer)
        scratch.sweep(layer)
    sweep(Path(os.environ.get("TMPDIR") or "/tmp"), JOURNAL_PREFIX)  # `tempfile` skips a full one
    with suppress(OSError):
        parent = Path(tempfile.gettempdir())
        sweep(parent, JOURNAL_PREFIX)
        if not os.statvfs(parent).f_flag & os.ST_NOEXEC:  # Triton loads launchers from its cache
            return cleanup.enter_context(temporary_folder(parent, JOURNAL_PREFIX, 0o700))
    with writing_to(cache.writable):
        return cleanup.enter_context(temporary_folder(cache.folder(_RUNS), JOURNAL_PREFIX, 0o700))


def place_all(
    adapters: Sequence[CacheAdapter], work: Path, recording: bool, cleanup: ExitStack
) -> dict[str, Place]:
    """Return the folder for each variable. Of the adapters that share one, the first decides."""
    places: dict[str, Place] = {}
    for adapter in adapters:
        if adapter.variable not in places:
            places[adapter.variable] = _place(adapter, work, recording, cleanup)
    return places


def _place(adapter: CacheAdapter, work: Path, recording: bool, cleanup: ExitStack) -> Place:
    """Return the folder for the adapter's variable.

    `run` leaves a cache where the tool keeps it, so that the command has the hits it would have
    alone. `record` needs an empty one, or the recording would lack what was cached already.
    """
    chosen = os.environ.get(adapter.variable)
    own = Path(adapter.folder_in(chosen or _default_of(adapter)))
    has_home = bool(chosen) or own.is_absolute()
    own = own.absolute()
    starts_empty = recording and adapter.placement in ("usual", "private")
    stays = not starts_empty and has_home and bool(chosen or adapter.placement != "private")
    if adapter.placement == "fixed" or (stays and _make_writable(own, cleanup)):
        return Place(own, is_default=not chosen)
    (private := work / "caches" / adapter.variable).mkdir(parents=True)
    return Place(private, True, starts_from=() if starts_empty else (own, *adapter.also_in()))


def _default_of(adapter: CacheAdapter) -> str:
    try:
        return adapter.default()
    except OSError:  # it is below the temporary folder, and there is none
        return os.devnull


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
