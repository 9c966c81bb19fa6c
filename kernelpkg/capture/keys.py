"""Compare what a tool's own cache key is made of, here and in a recording."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

FILE_NAME = "kernelpkg-keys.json"  # among a recording's files; it is never seeded

Key = dict[str, str]  # each part of the key, by a name that a user knows

_HIDDEN = "#"


def hidden(value: object) -> str:
    """Return a stand-in for a value that may be secret or long: 16 bits of its hash."""
    text = json.dumps(value, sort_keys=True, default=str)
    return _HIDDEN + hashlib.sha256(text.encode()).hexdigest()[:4]


def encode(keys: Sequence[Key]) -> bytes:
    """Return the content of the keys file. The order of the ranks does not show in it."""
    return json.dumps(sorted(keys, key=lambda key: sorted(key.items())), sort_keys=True).encode()


def read(path: Path) -> list[Key]:
    """Return the keys in a keys file, or none if it is missing or is not one."""
    try:
        return [{n: str(v) for n, v in key.items()} for key in json.loads(path.read_bytes())]
    except (OSError, ValueError, TypeError, AttributeError):
        return []


def differences(live: Sequence[Key], recorded: Sequence[Key]) -> list[str]:
    """Say how each live key differs from the nearest recorded one."""
    found: list[str] = []
    for key in live:
        nearest = sorted((_compare(key, old) for old in recorded), key=len)
        found += nearest[0] if nearest else ()
    return list(dict.fromkeys(found))


def _compare(new: Key, old: Key) -> list[str]:
    return [
        f"{name} differs from the recording"
        if new[name].startswith(_HIDDEN)
        else f"{name} is {new[name]}, and was {old[name]} in the recording"
        for name in new
        if old.get(name, new[name]) != new[name]
    ]
