"""The lock file: the exact bundles that a deployment uses."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from kernelpkg.model import codec, limits, names
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.host import Target
from kernelpkg.model.user_toml import parse_toml

_HEADER = f"# Written by `kernelpkg lock`. Do not edit.\nformat = {codec.FORMAT}\n"


class Pin(NamedTuple):
    """One bundle of a lock file, with the version that it was locked as."""

    name: str
    version: str
    target: Target
    key: str
    digest: str


Pins = Collection[Pin] | None  # None where no lock file is in force


def pin_to_json(pin: Pin) -> Json:
    fields = {"name": pin.name, "version": pin.version, **codec.target_to_json(pin.target)}
    return fields | {"key": pin.key, "digest": pin.digest}


def pin_from_json(table: Json) -> Pin:
    return Pin(
        names.check_name(expect(table["name"], str)),
        names.check_version(expect(table["version"], str)),
        codec.target_from_json(table),
        names.check_digest(expect(table["key"], str)),
        names.check_digest(expect(table["digest"], str)),
    )


def format_lock(pins: Iterable[Pin]) -> bytes:
    """Return a lock file, sorted to be reproducible. No checked value needs TOML escaping."""
    blocks = [_HEADER]
    for pin in sorted(set(pins), key=lambda p: (p.name, p.version, str(p.target), p.digest)):
        lines = (f'{name} = "{value}"\n' for name, value in pin_to_json(pin).items())
        blocks.append("[[bundle]]\n" + "".join(lines))
    return "\n".join(blocks).encode()


def parse_lock(data: bytes, what: str = "the lock file") -> tuple[Pin, ...]:
    def read(document: Json) -> tuple[Pin, ...]:
        return tuple(map(pin_from_json, codec.expect_list(document["bundle"], dict)))

    return codec.decode(data, what, read, limits.LOCK_FILE_BYTES, parse_toml)
