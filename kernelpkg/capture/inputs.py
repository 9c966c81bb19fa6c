"""Read the settings and modules of `run`, and tell a mistake from a damaged file.

A wrong flag, setting or module name is refused, as by any command: whoever typed it is there to
correct it. A file that can no longer be read makes a cold start, unless ON_MISS is `error`.
"""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.on_disk import OnDisk, read_on_disk
from kernelpkg.errors import InputError
from kernelpkg.model.lockfile import Pins
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.settings import Settings, config_file, load_settings, read_table
from kernelpkg.sources.find import (
    Spec,
    builtin_names,
    find_all,
    from_file,
    is_provided,
    manifests_in,
    read_pins,
)
from kernelpkg.sources.shipped import locked_modules
from kernelpkg.supply.apps import current_manifests, is_cached, module_in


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


def find_modules(
    texts: Sequence[str], adapters: Sequence[CacheAdapter], settings: Settings
) -> tuple[Sequence[Spec | OnDisk], dict[str, str]]:
    """Return the modules that `texts` name, and the fault of each path that is damaged.

    With a registry, any other name is taken for an APP: it may be published at any time.
    """

    def is_app(name: str) -> bool:
        return bool(settings.registry) or is_cached(name, settings)

    pins = read_pins(settings.lock)
    if not texts:
        return locked_modules(settings.lock) if settings.lock else [], {}
    specs: dict[object, Spec | OnDisk] = {}
    damaged = {}
    for text in (part for whole in texts for part in _parts(whole, pins)):
        is_unpinned = pins is None and text.endswith(FILE_NAME)
        if is_unpinned and (own := read_on_disk(Path(text), adapters)):
            specs[own.top] = own
            continue
        try:
            specs |= {(s.name, s.version, s.argument): s for s in find_all([text], pins, is_app)}
        except InputError as error:
            if not os.path.exists(os.path.expanduser(text)) or settings.on_miss == "error":
                raise
            log.warn(f"starting without {text}: {error.message}")
            damaged[text] = error.message
    return list(specs.values()), damaged


def parts_of(
    version: Entry, adapters: Sequence[CacheAdapter], fits: bool
) -> tuple[list[Spec | OnDisk], dict[str, InputError]]:
    """Return the modules in a version of an APP, and the fault of each that cannot be read here.

    Unless it `fits` this host, take only the JITs' modules, and let them be built for any GPU.
    """
    parts: list[Spec | OnDisk] = []
    faults = {}
    for folder, path in current_manifests(version).items():
        if cache := read_on_disk(path, adapters):
            parts += [cache] * fits
            continue
        try:
            spec = from_file(path)
        except InputError as error:
            faults[module_in(folder)] = error
            continue
        if fits:
            parts.append(spec)
        elif (sources := spec.sources) and sources.manifest.generated:
            manifest = sources.manifest._replace(any_arch=True)
            parts.append(spec._replace(sources=sources._replace(manifest=manifest)))
    return parts, faults


def _parts(text: str, pins: Pins) -> list[str]:
    """Return the manifests in the folder that `text` names, or else `text` itself."""
    path = os.path.expanduser(text)
    is_name = is_provided(text) or text in {*builtin_names(), *(pin.name for pin in pins or ())}
    if os.path.isdir(path) and not is_name:
        with suppress(InputError):  # finding it as a module names the fault
            return list(map(str, manifests_in(path)))
    return [text]
