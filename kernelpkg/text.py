"""Make text from a registry, a user or another program safe to show."""

import re

# Not printable to Python, but part of ordinary writing: wide and no-break spaces, and joiners.
_HARMLESS = "\u00a0\u202f\u3000\u200c\u200d"

# What comes before the last @ of a URL.
_CREDENTIAL = r"""(?x) :// (?:
    [^/\s:]{0,500} : (?![0-9]+[/,]) \S{0,4000}  # a password, which may hold a slash
  | [^/\s]{1,4000}  # a user or a token
  | [^/\s:\[]{1,500} : (?![0-9]+\b|\s) [^@]{1,200}  # a password with a space
) @"""


def plain(text: str, keep: str = "\n\t") -> str:
    r"""Write each control character, except those in `keep`, as an escape such as `\x1b`.

    Such text cannot control a terminal, and can be encoded even if it came from bytes that were
    not UTF-8.
    """
    if text.isprintable():
        return text
    kept = keep + _HARMLESS
    return "".join(
        c if c.isprintable() or c in kept else ascii(c)[1:-1].replace(r"\udc", r"\x") for c in text
    )


def without_credentials(text: str) -> str:
    """Replace the user and password of each URL in `text` with asterisks."""
    return re.sub(_CREDENTIAL, "://***@", text) if "://" in text else text
