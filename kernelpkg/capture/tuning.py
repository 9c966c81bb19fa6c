"""Keep what a command added to a private cache, for later commands with the same binding.

Tuning results are kept for the GPUs that measured them.
"""

from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import write_in
from kernelpkg.capture.adapter import CacheAdapter
from kernelpkg.capture.folder import Folder, walk
from kernelpkg.errors import HostError
from kernelpkg.files import writing_to
from kernelpkg.host import probe
from kernelpkg.model import codec
from kernelpkg.settings import Settings


def kept_results(adapter: CacheAdapter, settings: Settings) -> dict[str, Path]:
    """Return the kept files by their paths in the tool's folder. A later layer's file wins."""
    files: dict[str, Path] = {}
    for layer in Cache(settings).layers:
        if (layer / "tuning" / f"+{adapter.name}").is_dir():
            kept = layer / _kept_at(adapter, settings)
            files |= {name: kept / name for name in walk(kept) if adapter.holds(name)}
    return files


def keep_results(folder: Folder, settings: Settings) -> None:
    """Copy the new results of a private folder into the cache."""
    try:
        if names := list(filter(folder.adapter.holds, folder.written())):
            layer = Cache(settings).writable
            kept = layer / _kept_at(folder.adapter, settings)
            with writing_to(kept):
                for name in names:
                    write_in(layer, kept / name, (folder.path / name).read_bytes())
    except HostError as error:
        log.warn(f"{folder.adapter.name}: the new results are not kept: {error}")


def _kept_at(adapter: CacheAdapter, settings: Settings) -> Path:
    try:
        binding = [adapter.requirements(host) for host in probe.find_hosts(settings)]
    except HostError:
        binding = []
    devices = sorted(gpu.uuid for gpu in probe.visible_gpus()) if adapter.is_tuning else []
    return Path("tuning", f"+{adapter.name}", codec.digest_of([binding, devices])[:32])
