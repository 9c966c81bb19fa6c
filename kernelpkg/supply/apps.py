"""Tell an APP from a mistyped module, and get an APP together with its modules."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.labels import numbered
from kernelpkg.cache.layers import Cache
from kernelpkg.errors import InputError, RegistryError
from kernelpkg.model import app
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.names import unslug
from kernelpkg.settings import Settings
from kernelpkg.sources import shipped
from kernelpkg.sources.find import Spec, find_all, from_file, read_pins
from kernelpkg.sources.recorded import is_for_other_packages, manifest_in
from kernelpkg.supply.status import ModuleStatus, on_each_host

Get = Callable[[Sequence[ModuleStatus]], list[ModuleStatus]]


def is_cached(name: str, settings: Settings) -> bool:
    """Return True if this cache has had a numbered version of `name`."""
    return bool(numbered(Cache(settings), name))


def is_known(name: str, settings: Settings) -> bool:
    """Return True if `name` is an APP in the cache or in a registry, or a registry cannot say."""
    if is_cached(name, settings):
        return True
    for url in settings.registry:
        from kernelpkg.registry import open_registry  # a start from the cache needs none

        try:
            envelope = open_registry(url, settings).envelope(name)
        except RegistryError:
            return True  # so that the registry's fault is the one that is reported
        if envelope and app.newest_first(envelope.index):
            return True
    return False


def wants_of(
    modules: Sequence[str], settings: Settings, cpu: str | None = None
) -> list[ModuleStatus]:
    """Return an empty status for each MODULE argument on each of this machine's hosts."""
    if settings.lock and not modules:
        return on_each_host(shipped.locked_modules(settings.lock), settings, cpu)
    specs = find_all(modules, read_pins(settings.lock), lambda name: is_known(name, settings))
    return on_each_host(specs, settings, cpu)


def manifests_of(version: Entry) -> dict[str, Path]:
    """Return the manifest in each folder of a version of an APP."""
    folders = sorted({name.partition("/")[0] for name in version.bundle.files})
    return {folder: manifest_in(version.path / folder) for folder in folders}


def module_in(folder: str) -> str:
    """Return the name of the module in a folder of a version of an APP."""
    return unslug(folder.partition("+")[0])


def current_manifests(version: Entry) -> dict[str, Path]:
    """Return `manifests_of`, less each for other packages whose module has one for this host's.

    A push after an upgrade keeps a module's earlier manifest, for the pods that are not upgraded.
    """
    manifests = manifests_of(version)
    counts = Counter(map(module_in, manifests))
    other = {
        f for f, p in manifests.items() if counts[module_in(f)] > 1 and is_for_other_packages(p)
    }
    met = {module_in(folder) for folder in manifests.keys() - other}
    return {f: p for f, p in manifests.items() if not (f in other and module_in(f) in met)}


def with_members(get: Get, wants: Sequence[ModuleStatus], cache: Cache) -> list[ModuleStatus]:
    """Return `get(wants)`, and then the same for the modules of each APP among them."""
    statuses = one_version_each(get(wants), cache)
    asked = {(s.wanted.name, s.wanted.version, s.host.arch) for s in statuses}
    members = {
        (spec.name, spec.argument or spec.version, status.host.arch): ModuleStatus(
            spec._replace(flags=status.wanted.flags).on(status.host), status.host
        )
        for status in statuses
        if status.bundle and status.bundle.is_app
        for spec in _members(status.bundle, status.entry)
    }
    more = [status for key, status in members.items() if key not in asked]
    return statuses + (get(more) if more else [])


def _members(version: Bundle, entry: Entry | None) -> list[Spec]:
    """Return the modules of a version of an APP that this host needs, most of them by label.

    One with several labels may have been built with other packages too. Its manifests then tell.
    """
    labels = list(dict.fromkeys(Spec(pin.name, pin.version) for pin in app.members(version)))
    counts = Counter(label.name for label in labels)
    found = []
    for folder, path in current_manifests(entry).items() if entry else ():
        is_shipped = folder.endswith(shipped.MARK)
        if not (is_shipped or counts[module_in(folder)] > 1):
            continue
        try:
            spec = from_file(path)
        except InputError as error:  # its package is not installed here
            if is_shipped:
                log.warn_once(f"a module of {version.name} is left out: {error.message}")
            continue
        if is_shipped or not (spec.sources and spec.sources.manifest.generated):
            found.append(spec)
    told = {spec.name for spec in found if counts[spec.name] > 1}
    return [label for label in labels if label.name not in told] + found


def one_version_each(statuses: Sequence[ModuleStatus], cache: Cache) -> list[ModuleStatus]:
    """Return `statuses` with only the newest version that was found of each APP on each host.

    A lock file pins a version for each kind of host, so most of them are not for this one.
    """
    labelled = [_with_number(status, cache) for status in statuses]
    found = [status for status in labelled if status.bundle and status.bundle.is_app]
    found.sort(key=lambda status: app.number([status.wanted.version]))
    newest = {(status.wanted.name, status.host.arch): status for status in found}
    return [s for s in labelled if newest.get((s.wanted.name, s.host.arch), s) is s]


def _with_number(status: ModuleStatus, cache: Cache) -> ModuleStatus:
    wanted, bundle = status.wanted, status.bundle
    if wanted.is_newest and bundle and (known := numbered(cache, wanted.name).get(bundle.digest)):
        return status._replace(wanted=wanted._replace(version=str(known.number)))
    return status
