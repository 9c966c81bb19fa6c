"""Choose what to build of a recorded JIT module, before the command asks for it."""

import re
from collections.abc import Callable

from kernelpkg.model.host import Host
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources

# Gives a recorded module as its tool will ask for it on a host, or None if it will not ask.
Forecast = Callable[[Sources, Host, Settings], Sources | None]

_forecasts: dict[str, Forecast] = {}


def register_forecast(namespace: str, forecast: Forecast) -> None:
    """Make `forecast` decide for every name that starts with `namespace/`."""
    _forecasts[namespace] = forecast


def to_build(sources: Sources, host: Host, settings: Settings) -> Sources | None:
    """Return the sources to build for `host`, or None if the command is not expected to ask."""
    manifest = sources.manifest
    if not (manifest.generated and manifest.kind == "library") or _names_other_gpu(sources, host):
        return None
    if manifest.archs and not (manifest.any_arch or host.arch.best_of(manifest.archs)):
        return None
    forecast = _forecasts.get(manifest.name.partition("/")[0])
    return forecast(sources, host, settings) if forecast else sources


def _names_other_gpu(sources: Sources, host: Host) -> bool:
    manifest = sources.manifest
    others = (arch for arch in manifest.archs if not arch.runs_on(host.arch))
    numbers = {f"{arch.major}{arch.minor}" for arch in others}
    return any(re.search(rf"(sm_?|_){number}[af]?(_|$)", manifest.name) for number in numbers)
