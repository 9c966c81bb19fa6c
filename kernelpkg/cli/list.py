import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import click

from kernelpkg.cache import index_state, labels
from kernelpkg.cache.entry import open_entry
from kernelpkg.cache.layers import Cache, walk_entries
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish, print_table
from kernelpkg.errors import FormatError
from kernelpkg.model.bundle import Bundle
from kernelpkg.model.codec import Json
from kernelpkg.model.index import Listing
from kernelpkg.model.sizes import format_size
from kernelpkg.model.yank import Yank
from kernelpkg.registry import open_registry
from kernelpkg.settings import Settings, load_settings
from kernelpkg.threads import in_parallel


@click.command("list")
@options.registry
@options.as_json
def command(registry: tuple[str, ...], as_json: bool) -> None:
    """Show what the cache holds or, with --registry, a registry.

    \b
    Example:
      kernelpkg list
      kernelpkg list --registry s3://kernels/release
    """
    settings = load_settings(registry=registry)
    rows = [*_published(settings)] if registry else [*_cached(Cache(settings))]
    headings = ("module", "version", "target", "kind", "size", "bundle", "note")
    print_table(headings, map(_cells, rows))
    finish({"bundles": rows}, as_json)


def _cells(row: Json) -> Sequence[object]:
    versions = ", ".join(row["versions"]) or "(built here)"
    size, yanks = format_size(row["bytes"]), "; ".join(row["yanks"])
    return row["name"], versions, row["target"], row["kind"], size, row["digest"][:12], yanks


def _published(settings: Settings) -> Iterator[Json]:
    for url in settings.registry:
        registry = open_registry(url, settings)
        for index in filter(None, in_parallel(registry.index, registry.names(), 8)):
            yanked = index.yanks_by_sources()
            for listing in index.bundles:
                yanks = yanked[listing.sources_id]
                yield _row(index.name, listing, listing.versions, listing.size, registry.url, yanks)


def _cached(cache: Cache) -> Iterator[Json]:
    versions_of = functools.cache(functools.partial(labels.versions_by_digest, cache))
    yanks_of = functools.cache(functools.partial(_yanks_by_key, cache))
    for layer in cache.layers:
        for name, path in walk_entries(layer):
            with suppress(FormatError):  # `verify` reports these
                _, bundle, parts, _ = open_entry(path)
                versions = tuple(versions_of(name).get(bundle.digest, ()))
                size = sum(file.size for file in bundle.files_in(parts).values())
                yanks = [yank for yank in yanks_of(name).get(bundle.key, ()) if yank.names(bundle)]
                yield _row(name, bundle, versions, size, str(path), yanks)


def _yanks_by_key(cache: Cache, name: str) -> dict[str, list[Yank]]:
    found: dict[str, list[Yank]] = {}
    for yank in index_state.yanks(cache, name):
        for sources in yank.sources:
            found.setdefault(sources.key, []).append(yank)
    return found


def _row(
    name: str, bundle: Bundle | Listing, versions: Many, size: int, where: str, yanks: list[Yank]
) -> Json:
    covering = (yank for yank in yanks if yank.covers(bundle.target.arch))
    return {
        "name": name,
        "versions": versions,
        "target": bundle.target,
        "kind": bundle.kind,
        "bytes": size,
        "digest": bundle.digest,
        "where": where,
        "yanks": [*dict.fromkeys(map(str, covering))],
    }
