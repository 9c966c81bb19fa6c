"""Read TOML as people type it: UTF-8 or UTF-16, numbers for strings, a string for a list."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from kernelpkg.errors import InputError

Table = dict[str, Any]


def parse_toml(data: bytes, is_secret: bool = False) -> Table:
    """Parse TOML. Floats stay text, so that `version = 1.10` is not version 1.1."""
    import tomllib  # both are slow to import, and many hits read no TOML

    import webencodings

    try:
        text = webencodings.decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8", "save the file as UTF-8") from None
    text = text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
    if "```" in text or not text.isascii():
        text = _without_paste_marks(text)
    try:
        return tomllib.loads(text, parse_float=str)
    except (ValueError, RecursionError) as error:
        hint = _syntax_hint(text, error, quote=not is_secret)
        raise InputError(f"not valid TOML: {error}", hint) from None


def _without_paste_marks(text: str) -> str:
    """Remove the code fences and odd spaces of pasted text, except within strings and comments."""
    strings = r'"(?:[^"\\\n]|\\.)*"' r"|'[^'\n]*'|#[^\n]*"
    marks = r"^```[a-z]*[ \t]*$|[\u00a0\u2007\u202f\u3000]"
    return re.sub(f"({strings})|{marks}", lambda match: match[1] or " ", text, flags=re.M)


def _syntax_hint(text: str, error: Exception, quote: bool) -> str:
    number = re.search(r"at line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1][:200] if number else ""
    advice = 'put text in quotes, as in version = "1.0.0", and close every quote and bracket'
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        advice = "replace the curly quotes with straight ones"
    return f"{advice}; the line is: {line}" if quote and line.strip() else advice


def closest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the valid word that `word` may be a misspelling of."""
    import difflib

    return next(iter(difflib.get_close_matches(word[:100].lower(), list(valid), 1, cutoff)), None)


def suggest(word: str, valid: Iterable[str]) -> str:
    """Return a hint that names the closest valid word, or "" if none is close."""
    return f"did you mean {close!r}?" if (close := closest(word, valid)) else ""


def nearest(word: str, valid: Collection[str]) -> str:
    """Return a hint that names the closest valid word, or else all of them."""
    return suggest(word, valid) or f"use one of: {', '.join(sorted(valid))}"


def check_keys(table: Table, valid: Collection[str], where: str = "") -> None:
    """Raise one error that lists the unknown keys."""
    if unknown := [key for key in table if key not in valid][:10]:
        raise InputError(
            f"unknown key {', '.join(map(repr, unknown))}{where}",
            " ".join(dict.fromkeys(nearest(key, valid) for key in unknown)),
        )


def text_of(value: object, key: str) -> str:
    if isinstance(value, str | int) and not isinstance(value, bool) and "\0" not in str(value):
        return str(value).strip()
    raise InputError(f"{key} must be text, not a {type(value).__name__}", "put the value in quotes")


def texts_of(value: object, key: str) -> tuple[str, ...]:
    """Return a list's non-empty strings. A single value counts as a list of one."""
    items = value if isinstance(value, list) else [value]
    return tuple(filter(None, (text_of(item, key) for item in items)))


def table_of(value: object, key: str) -> Table:
    if not isinstance(value, dict):
        raise InputError(f"{key} must be a table", f"start it with a line [{key}]")
    return value


def choice_of(value: object, key: str, valid: Collection[str]) -> str:
    if (word := text_of(value, key).lower()) not in valid:
        raise InputError(f"{key} cannot be {value!r}", nearest(word, valid))
    return word


def boolean_of(value: object, key: str) -> bool:
    if isinstance(value, bool):
        return value
    yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return choice_of(value, key, yes + no) in yes
