"""Run as Python starts under `record` or `run`: note where this process points other tools' caches.

An engine that chooses its own folder for one would otherwise compile there unseen. Each watched
variable has a folder `variables/NAME/` in the journal, which gets a link to each of its values.
"""

import binascii
import os

_folder = os.environ["KERNELPKG_JOURNAL"] + "/variables"
_putenv = os.putenv


def _note(name: str, value: str) -> None:
    if value and name in _watched:
        try:
            path = os.path.abspath(os.path.expanduser(value))
            os.symlink(path, f"{_folder}/{name}/{binascii.crc32(os.fsencode(path)):x}")
        except OSError:
            pass  # it is noted already, or a daemon has outlived its command


def _noting_putenv(name: str | bytes, value: str | bytes, /) -> None:
    _putenv(name, value)
    _note(os.fsdecode(name), os.fsdecode(value))


_watched = os.listdir(_folder) if os.path.isdir(_folder) else []
for _name in _watched:
    _note(_name, os.environ.get(_name, ""))
os.putenv = _noting_putenv  # type: ignore[assignment]
