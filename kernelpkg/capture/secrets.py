"""Find the tokens, keys and passwords that a command was given, so that no recording holds one."""

import json
import os
import re
from collections.abc import Iterable, Mapping

SHORTEST = 6  # a shorter value would be found in any large file by chance

_NAME = re.compile(
    r"(^|[_-])(API_?KEYS?|KEY|TOKEN|SECRETS?|PASSWORD|PASSWD|PASS|PASSPHRASE|CREDENTIALS?|AUTH)"
    r"($|[_-])|(PASSWORD|TOKEN|SECRET)$",
    re.IGNORECASE,
)
_NOT_THE_SECRET = re.compile(r"[_-](FILE|PATH|DIR|SOCK|URL|URI|TYPE|METHOD|MODE|NAME)$", re.I)
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")


def in_words(words: Iterable[str]) -> dict[str, str]:
    """Map each secret to its name, in words such as `NAME=value` and `--api-key value`."""
    found: dict[str, str] = {}
    option = ""
    for word in (each for whole in words for each in _with_its_words(whole)):
        name, equals, value = word.partition("=")
        if option and not word.startswith("-"):
            found |= _secrets_of(option, word)
        if equals:
            found |= _secrets_of(name, value)
        found |= dict.fromkeys(_URL_PASSWORD.findall(word), name if equals else "a URL's password")
        if word.startswith("-") or not option.endswith("key"):  # --api-key takes several values
            option = word if word.startswith("--") and not equals else ""
    return {secret: name for secret, name in found.items() if len(secret) >= SHORTEST}


def in_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """Map each secret to the variable that holds it."""
    return in_words(f"{name}={value}" for name, value in environ.items())


def name_of_secret_in(content: bytes, secrets: Mapping[str, str]) -> str | None:
    """Return the name of a secret that `content` holds, as it is or as a JSON string."""
    for secret, name in secrets.items():
        if any(os.fsencode(form) in content for form in {secret, json.dumps(secret)[1:-1]}):
            return name
    return None


def _with_its_words(word: str) -> list[str]:
    """Return a word and, in case it is a script for `sh -c`, the words within it."""
    within = re.findall(r"[^\s;&|()]+", re.sub("[\"']", "", word)) if " " in word else []
    return [word, *within]


def _secrets_of(name: str, value: str) -> dict[str, str]:
    if name == "KERNELPKG_TOKENS":
        return {item.partition("=")[2].strip(): name for item in value.split(",")}
    is_path = value.startswith("/") and os.path.exists(value)
    is_count = re.fullmatch("[0-9]{1,7}", value) and "PASS" not in name.upper()  # TOKEN_LIMIT
    if (
        not _NAME.search(name)
        or _NOT_THE_SECRET.search(name)
        or is_path
        or is_count
        or value[:1] == "$"
    ):
        return {}
    return dict.fromkeys([value, *map(str.strip, value.split(","))], name)
