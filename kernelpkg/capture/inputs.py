"""Read the settings and modules of `run`, and tell a mistake from a damaged file.

A wrong flag, setting or module name is refused, as by any command: whoever typed it is there to
correct it. A file that can no longer be read makes a cold start, unless ON_MISS is `error`.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.settings import Settings, config_file, load_settings, read_table
from kernelpkg.sources.find import Spec, find_all, read_pins


def read_settings(flags: Mapping[str, Any]) -> tuple[Settings, InputError | None]:
    """Return the settings, and the fault of the settings file or the lock file if it is damaged."""
    path, settings = config_file(), None
    try:
        if path:
            read_table(path)
        path = None
        settings = load_settings(**flags)
        path = settings.lock
        read_pins(path)
    except InputError as error:
        settings = settings or load_settings(
            {**os.environ, "KERNELPKG_CONFIG": os.devnull}, **flags
        )
        if not (path and os.path.exists(path)) or settings.on_miss == "error":
            raise
        return settings, error
    return settings, None


def find_modules(texts: Sequence[str], settings: Settings) -> tuple[list[Spec], dict[str, str]]:
    """Return the modules that `texts` name, and the fault of each path that is damaged."""
    pins = read_pins(settings.lock)
    if not texts:
        return find_all(texts, pins) if settings.lock else [], {}
    specs: dict[tuple[str, str, str], Spec] = {}
    damaged = {}
    for text in texts:
        try:
            specs |= {(s.name, s.version, s.argument): s for s in find_all([text], pins)}
        except InputError as error:
            if not os.path.exists(os.path.expanduser(text)) or settings.on_miss == "error":
                raise
            log.warn(f"starting without {text}: {error.message}")
            damaged[text] = error.message
    return list(specs.values()), damaged
