"""Tell whether a tool has already built a module by itself, from the sources that are here."""

import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path

from kernelpkg.model import refs
from kernelpkg.sources.local import Sources

_STEP = "kernelpkg-step "


def is_up_to_date(
    path: Path, sources: Sources, write_ninja: Callable[[], object] = lambda: None
) -> bool:
    """Return True if ninja would not rebuild the library at `path`, by the build.ninja there.

    ninja goes by modification times, and leaves some headers out. So no file of a package that
    the module could read may have changed since the library was written, by either of its times.
    """
    manifest = sources.manifest
    named = (*manifest.sources, *manifest.include_dirs, *manifest.system_include_dirs)
    installed = {sources.locate(ref) for ref in named if refs.split(ref)[0] != refs.OWN}
    try:
        library = os.stat(path)
        for modified, changed in map(_newest_times, installed):
            if modified > library.st_mtime_ns or changed > library.st_ctime_ns:
                return False
        write_ninja()
        dry_run = subprocess.run(
            ["ninja", "-n", "-C", path.parent],
            env=os.environ | {"NINJA_STATUS": _STEP},
            capture_output=True,
            check=True,
        )
    except (OSError, RuntimeError, subprocess.CalledProcessError):
        return False
    return _STEP.encode() not in dry_run.stdout


@functools.cache
def _newest_times(top: str) -> tuple[int, int]:
    """Return the latest modification time and change time of a file, or of those in a folder."""
    files = [f"{folder}/{name}" for folder, _, names in os.walk(top) for name in names]
    times = [os.stat(path) for path in files or [top] if os.path.isfile(path)]
    return (
        max((status.st_mtime_ns for status in times), default=0),
        max((status.st_ctime_ns for status in times), default=0),
    )
