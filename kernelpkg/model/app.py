"""An APP: the recordings of one deployment, under one name.

Each version is a `files` bundle that holds a recording's folder, and whose recipe lists the bundles
of that recording's modules. Versions are numbered from 1. A host takes the highest that fits.
"""

from collections.abc import Iterable, Mapping

from kernelpkg.model import codec, limits
from kernelpkg.model.bundle import RECORD_NAME, Bundle, File, seal
from kernelpkg.model.host import Host, Target, why_not
from kernelpkg.model.index import Index, Listing
from kernelpkg.model.lockfile import Pin, pin_from_json, pin_to_json

_ENGINES = ("vllm", "sglang", "tensorrt-llm", "flashinfer-python", "torch", "triton")
_FACTS = ("capability", "gpu", "cpu", "python", *(f"package:{name}" for name in _ENGINES))


def members(bundle: Bundle) -> tuple[Pin, ...]:
    """Return the bundles of a version's modules."""

    def read(document: codec.Json) -> tuple[Pin, ...]:
        listed = codec.expect(document["recipe"]["app"], dict)["members"]
        return tuple(map(pin_from_json, codec.expect_list(listed, dict)))

    return codec.decode(bundle.record, RECORD_NAME, read, limits.RECORD_BYTES)


def binding(host: Host, of_caches: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the facts that a host must share with `host` to take a version recorded there.

    They tell GPUs and engine releases apart. A cache's finer facts, such as the CPU's instruction
    sets, decide only whether that cache is used.
    """
    packages = [name for requires in of_caches for name in requires if name.startswith("package:")]
    return {name: value for name in (*_FACTS, *packages) if (value := host.fact(name))}


def seal_version(
    name: str,
    host: Host,
    requires: Mapping[str, str],
    files: Mapping[str, File],
    pins: Iterable[Pin],
) -> Bundle:
    """Return the `bundle.json` of a version."""
    recipe = {
        "kind": "files",
        "sources": {".": codec.digest_of({path: file.sha256 for path, file in files.items()})},
        "requires": dict(requires),
        "app": {"members": sorted(map(pin_to_json, set(pins)), key=codec.canonical)},
    }
    return seal(name, recipe, Target(host.arch._replace(suffix="")), files, requires=requires)


def number(labels: Iterable[str]) -> int:
    """Return the highest version number among these labels, or 0."""
    return max((int(label) for label in labels if label.isascii() and label.isdecimal()), default=0)


def newest_first(index: Index) -> list[Listing]:
    """Return the listings that may be versions of an APP, yanked ones too."""
    numbered = (item for item in index.bundles if item.kind == "files" and number(item.versions))
    return sorted(numbered, key=lambda item: -number(item.versions))


def standing(index: Index) -> list[Listing]:
    """Return the versions that are not yanked, newest first."""
    yanks = index.yanks_by_sources()
    return [
        item
        for item in newest_first(index)
        if not any(yank.covers(item.target.arch) for yank in yanks[item.sources_id])
    ]


def newest_for(host: Host, index: Index) -> Listing | None:
    """Return the version that `host` takes."""
    fitting = (i for i in standing(index) if not why_not(i.kind, i.target, i.requires, host))
    return next(fitting, None)


def nearest_to(host: Host, index: Index) -> Listing | None:
    """Return the newest of the versions that differ from `host` in the fewest facts."""

    def differences(listing: Listing) -> int:
        return sum(host.fact(name) != value for name, value in listing.requires.items())

    return min(standing(index), key=differences, default=None)


def newest_of_each(listings: Iterable[Listing]) -> list[Listing]:
    """Return, of versions that are given newest first, those that some host would take."""
    taken: list[Listing] = []
    for listing in listings:
        if not any(newer.requires.items() <= listing.requires.items() for newer in taken):
            taken.append(listing)
    return taken
