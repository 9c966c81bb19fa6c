"""Tell whether the installed FlashInfer is a release, untouched, by the RECORD of its wheel.

All of `data/` counts, since a generator may copy or render any file there, and so does each Python
file that has been imported. That is some hundreds of megabytes, so one process hashes `data/`, and
the others reuse its answer until a file's stamp changes.
"""

import base64
import csv
import functools
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from kernelpkg.files import write_atomically
from kernelpkg.host.facts import package_folder
from kernelpkg.jit.patching import imported_modules
from kernelpkg.model import codec
from kernelpkg.sources.hashing import Stamp, hash_source, stamp_of

_DATA = "data/"
_LEFTOVERS = (".pyc", ".orig", ".rej", ".bak", "~")  # no build reads these
_SETTLED_NS = 2_000_000_000  # a newer file could change again, and keep its stamp
_THREADS = 8


def why_not_pristine(notes: Path) -> str | None:
    """Return how FlashInfer differs from its release, or None. Answers are kept in `notes`."""
    package = package_folder("flashinfer") or ""
    infos = list(Path(package).parent.glob("flashinfer_python-*.dist-info"))
    if len(infos) != 1 or not (released := _released(infos[0] / "RECORD")):
        return "FlashInfer is an editable install, or has no RECORD to check its files against"
    if (infos[0] / "direct_url.json").exists():
        return "FlashInfer was installed from a path or URL, so it may be a build of other sources"
    try:
        change = _changed(package, _imported(), released)
        change = change or _changed_data(package, released, notes)
    except OSError as error:
        return f"FlashInfer's files cannot be checked: {error}"
    return f"FlashInfer's {change}" if change else None


@functools.cache
def _released(record: Path) -> dict[str, str]:
    """Return the SHA-256 of each file, by its path in the package. Return none if unreadable."""
    try:
        with open(record, newline="", encoding="utf-8") as file:
            return {
                path.removeprefix("flashinfer/"): base64.urlsafe_b64decode(f"{digest[7:]}=").hex()
                for path, digest, _size in filter(None, csv.reader(file))
                if path.startswith("flashinfer/")
                and digest.startswith("sha256=")
                and not _is_leftover(path)
            }
    except (OSError, ValueError, csv.Error):
        return {}


def _is_leftover(path: str) -> bool:
    return path.endswith(_LEFTOVERS) or "/." in path


def name_in_package(file: str) -> str | None:
    """Return the path of one of FlashInfer's Python files below its package, or None."""
    top = f"{sys.modules['flashinfer'].__path__[0]}/"
    return file.removeprefix(top) if file.startswith(top) else None


def _imported() -> list[str]:
    files = (vars(module).get("__file__") or "" for module in imported_modules("flashinfer"))
    return sorted(filter(None, map(name_in_package, files)))


def _changed(package: str, names: list[str], released: Mapping[str, str]) -> str:
    """Return the first difference among these files, or ""."""
    for name in names:
        if name not in released:
            return f"{name} is new"
        if hash_source(f"{package}/{name}") != released[name]:
            return f"{name} has changed"
    return ""


def _changed_data(package: str, released: Mapping[str, str], notes: Path) -> str:
    from concurrent.futures import ThreadPoolExecutor

    from filelock import FileLock

    stamps = dict(sorted(_stamps(package, _DATA)))
    expected = {name: digest for name, digest in released.items() if name.startswith(_DATA)}
    if odd := min(stamps.keys() ^ expected.keys(), default=None):
        return f"{odd} is {'new' if odd in stamps else 'missing'}"
    is_settled = all(time.time_ns() - stamp[3] > _SETTLED_NS for stamp in stamps.values())
    note = notes / f"checked-{codec.sha256(repr((stamps, expected)).encode())[:32]}"
    with suppress(FileNotFoundError):
        return note.read_text()
    notes.mkdir(parents=True, exist_ok=True)
    with FileLock(notes / "checking.lock"), ThreadPoolExecutor(_THREADS) as pool:
        with suppress(FileNotFoundError):  # another rank was first
            return note.read_text()
        shares = [list(stamps)[first::_THREADS] for first in range(_THREADS)]
        change = max(pool.map(lambda names: _changed(package, names, expected), shares))
        if is_settled:
            write_atomically(note, change.encode())
        return change


def _stamps(package: str, folder: str) -> Iterator[tuple[str, Stamp]]:
    with os.scandir(f"{package}/{folder}") as entries:
        for entry in entries:
            if _is_leftover(name := folder + entry.name) or name == f"{_DATA}aot":
                continue
            if entry.is_dir():
                yield from _stamps(package, f"{name}/")
            else:
                yield name, stamp_of(entry.stat())
