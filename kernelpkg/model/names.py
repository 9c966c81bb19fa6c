"""Check the strings that become file names and URLs."""

import re
from collections.abc import Iterable

from kernelpkg.errors import InputError
from kernelpkg.model import limits

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]*(?:/[A-Za-z0-9_][A-Za-z0-9_.-]*)*")
_VERSION = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]{0,99}")
_DIGEST = re.compile(r"[0-9a-f]{64}")


def is_name(text: str) -> bool:
    return len(text) <= limits.NAME_LENGTH and bool(_NAME.fullmatch(text))


def check_name(name: str) -> str:
    if not is_name(name):
        raise InputError(
            f"{name[:300]!r} is not a module name",
            f"use up to {limits.NAME_LENGTH} letters, digits and _ . - with / between groups",
        )
    return name


def check_version(version: str) -> str:
    if not _VERSION.fullmatch(version):
        raise InputError(
            f"{version[:300]!r} is not a version label",
            "use up to 100 letters, digits and . _ + - as in 1.0 or 1.0+patched",
        )
    return version


def is_torch_version(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+\.[0-9]+[A-Za-z0-9.+]{0,60}", text))


def parse_torch_versions(texts: Iterable[str]) -> tuple[str, ...]:
    """Read versions of torch, which a space, a comma or a semicolon may separate."""
    words = [word for text in texts for word in re.split(r"[\s,;]+", text) if word]
    if wrong := [word for word in words if not is_torch_version(word)]:
        raise InputError(
            f"{wrong[0][:100]!r} is not a version of torch",
            "write it as 2.11, 2.11.0 or 2.11+cu130",
        )
    return tuple(dict.fromkeys(words))


def check_digest(digest: str) -> str:
    if not _DIGEST.fullmatch(digest):
        raise InputError(f"{digest[:100]!r} is not a SHA-256 digest")
    return digest


def check_member(path: str) -> str:
    """Check the path of a file in a bundle: it must be relative, normalised and stay inside."""
    parts = path.split("/")
    if not path.isprintable() or "" in parts or "." in parts or ".." in parts:
        raise InputError(f"{path[:300]!r} is not a plain relative path")
    if parts[0] == "bundle.json":
        raise InputError("a bundle cannot hold a file of its own named bundle.json", "rename it")
    return path


def split_pin(text: str) -> tuple[str, str]:
    """Read `name==version`."""
    name, _, version = text.partition("==")
    return check_name(name.strip()), check_version(version.strip())


def slug(name: str) -> str:
    """Return a module's name as one path segment."""
    return name.replace("/", "~")


def unslug(segment: str) -> str:
    return segment.replace("~", "/")
