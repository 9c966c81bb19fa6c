"""Split a list of folders or registries, whose separator may also be in a name or a password."""

import os
import re
from pathlib import Path

_URL = re.compile(r"\s*(?:https?|hf|s3|oci|file)://", re.I)
_FOLDER = re.compile(r"\s*[/~.]")
_FILE = "file://"


def split_folders(text: str, base: Path) -> list[Path]:
    """Return the folders in a list that is split by colons. Relative ones start at `base`."""
    pieces, folders = text.split(":"), []
    while pieces:
        count = _folder_length(pieces, ":", base)
        if folder := ":".join(pieces[:count]).strip():
            folders.append(path_of(folder, base))
        del pieces[:count]
    return folders


def split_registries(text: str, base: Path) -> list[str]:
    """Return the URLs and absolute folders in a list that is split by commas."""
    pieces = re.sub(r"://[^/?\s]*@", lambda m: m[0].replace(",", "%2C"), text).split(",")
    registries = []
    while pieces:
        first = pieces[0].strip()
        if first.startswith(_FILE):
            count = _folder_length([first.removeprefix(_FILE), *pieces[1:]], ",", base)
        elif "://" in first or (":" in first and not _FOLDER.match(first)):
            count = _url_length(pieces, base)
        else:
            count = _folder_length(pieces, ",", base)
        if (item := ",".join(pieces[:count]).strip()).startswith(f"{_FILE}/"):
            from urllib.parse import unquote  # slow to import, and seldom needed

            registries.append(str(Path(unquote(item.removeprefix(_FILE)))))
        elif item:
            registries.append(item if "://" in item else str(path_of(item, base)))
        del pieces[:count]
    return registries


def spell_registry(registry: str) -> str:
    """Return a registry as an item of a list, such that `split_registries` reads it back."""
    if "://" in registry or not re.search(r"[,@]|\s$", registry):
        return registry
    return _FILE + re.sub(r"[%,@ ]", lambda match: f"%{ord(match[0]):X}", registry)


def path_of(text: str, base: Path) -> Path:
    return (base / os.path.expanduser(text)).absolute()


def _folder_length(pieces: list[str], separator: str, base: Path) -> int:
    """Return how many pieces the first folder has. A separator in an existing name is its own."""
    for count in range(len(pieces), 1, -1):
        name, slash, _ = pieces[count - 1].partition("/")
        start = separator.join([*pieces[: count - 1], name if slash else name.rstrip()])
        if os.path.isdir(path_of(start.lstrip(), base)):
            return count
    return 1


def _url_length(pieces: list[str], base: Path) -> int:
    """Return how many pieces the first URL has. Its password ends at the last @ that may be its."""
    may_have_password = ":" in pieces[0].replace("://", "", 1)
    count = 1
    for position, piece in enumerate(pieces[1:], 1):
        is_folder = bool(_FOLDER.match(piece))
        if _URL.match(piece) or (is_folder and not may_have_password):
            break
        if "@" in piece and not (is_folder and _starts_in_a_folder(piece.strip(), base)):
            count = position + 1
        elif position == count and not is_folder and "?" in "".join(pieces[:count]):
            count += 1  # the rest of a query
    return count


def _starts_in_a_folder(text: str, base: Path) -> bool:
    """Return True if a path's first name is a folder, as in /mnt/a@b and hardly in a password."""
    start = re.match(r"[~./]*[^~./][^/]*", text)
    return bool(start and os.path.isdir(path_of(start[0], base)))
