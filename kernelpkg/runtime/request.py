"""A request to the background worker. It is a folder, since a module's name alone loses too much.

request.json    the module, its roots and the host
generated/      a copy of generated sources, which their generator may rewrite
"""

from pathlib import Path
from typing import NamedTuple

from kernelpkg.errors import InputError, MissError
from kernelpkg.files import read_bounded
from kernelpkg.host.probe import host_of
from kernelpkg.model import codec, limits, refs
from kernelpkg.model.arch import parse_arch, parse_cuda
from kernelpkg.model.codec import Json
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import parse_manifest
from kernelpkg.sources.find import Wanted
from kernelpkg.sources.local import bind

_FILE, _COPY = "request.json", "generated"


class Request(NamedTuple):
    """`wanted` reads the copy of generated sources, if there is one. `original` then reads them."""

    wanted: Wanted
    host: Host
    original: Wanted | None = None


def encode_request(wanted: Wanted, host: Host) -> bytes:
    sources = wanted.sources
    is_cubin = sources and sources.manifest.kind == "cubin"
    document = {
        "name": wanted.name,
        "version": wanted.version,
        "key": sources and sources.key,
        "manifest": sources and sources.manifest.to_table(),
        "roots": sources and dict(sources.roots),
        "vendored": sources and sources.vendored,
        "arch": str(host.arch),
        "cuda": host.cuda and str(host.cuda),
        "gpu": host.fact("gpu"),
        "driver": host.driver,
        "driver_cuda": host.driver_cuda and str(host.driver_cuda),
        # The worker may not load the same libstdc++ as its caller.
        "facts": {} if is_cubin else {name: host.fact(name) for name in ("glibcxx", "cxxabi")},
    }
    return codec.encode(document)


def write_request(folder: Path, encoded: bytes, wanted: Wanted) -> None:
    (folder / _FILE).write_bytes(encoded)
    sources = wanted.sources
    if sources and sources.manifest.generated and sources.manifest.kind != "files":
        from kernelpkg.sources.snapshot import copy_own_inputs  # which other misses need not import

        copy_own_inputs(sources, folder / _COPY)


def read_request(folder: Path) -> Request:
    """Return the request in `folder`. Raise MissError if its sources have changed since."""
    data = read_bounded(folder / _FILE, limits.INDEX_BYTES)
    document, host = codec.decode(data, str(folder / _FILE), lambda d: (d, _host(d)))
    if document["manifest"] is None:
        return Request(Wanted(document["name"], document["version"]), host)
    manifest, roots = parse_manifest(document["manifest"]), document["roots"]
    vendored = document.get("vendored", "")
    argument = manifest.name if manifest.generated else roots.get(refs.OWN, "")
    copies = [roots | {refs.OWN: str(folder / _COPY)}] if (folder / _COPY).is_dir() else []
    found, why = [], "a source differs"
    for candidate in (*copies, roots):
        try:
            if (sources := bind(manifest, candidate, vendored)).key == document["key"]:
                found.append(Wanted.of(sources)._replace(argument=argument))
        except InputError as error:
            why = error.message
    if not found:
        raise MissError(
            f"its files changed after it was asked for: {why}",
            "ask for it again, once nothing is writing to them",
        )
    return Request(found[0], host, *found[1:])


def _host(document: Json) -> Host:
    return host_of(
        parse_arch(document["arch"]),
        codec.optional(document, "cuda", parse_cuda),
        document["gpu"],
        document["driver"],
        codec.optional(document, "driver_cuda", parse_cuda),
        document["facts"],
    )
