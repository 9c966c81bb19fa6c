"""Copying bundles from one registry to another, byte for byte."""

from collections.abc import Callable, Collection
from pathlib import Path

from kernelpkg.errors import MissError
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.registry.reader import Progress, Registry
from kernelpkg.registry.writer import Writer
from kernelpkg.threads import in_parallel


def mirror_module(
    source: Registry,
    writer: Writer,
    name: str,
    digests: Collection[str] | None,
    work: Path,
    track: Callable[[str, int], Progress],
) -> list[tuple[Listing, bool]]:
    """Copy a module's bundles, or just `digests`. Gives each, and whether it had to be copied."""
    envelope = source.envelope(name)
    if envelope:
        source.is_vouched(envelope, locked=digests is not None)
    theirs = envelope.index if envelope else Index(name)
    listings = [b for b in theirs.bundles if digests is None or b.digest in digests]
    if missing := set(digests or ()) - {listing.digest for listing in listings}:
        raise MissError(
            f"{source.url} lacks {len(missing)} of the lock file's bundles of {name}",
            "mirror from the registry that the lock file was made against",
        )

    def merge(index: Index) -> Index:
        for listing in listings:
            for version in listing.versions:
                writer.check_label(before, version, source.record(name, listing))
            index = index.with_listing(listing)
        # The source's word on yanks replaces the mirror's, unless the mirror's is the later one.
        copied = {version for listing in listings for version in listing.versions}
        if theirs.serial > index.serial:
            index = index._replace(yanks=tuple(y for y in index.yanks if y.version not in copied))
        fresh = (y for y in theirs.yanks if y.version in copied and y not in index.yanks)
        return index._replace(yanks=(*index.yanks, *fresh))

    current = writer.current(name)
    before = current.index if current else Index(name)
    merge(before)  # a refusal comes before any copying
    present = {listing.digest for listing in before.bundles}
    for listing in listings:
        if listing.digest not in present:
            _copy(source, writer, listing, work, track(f"{name} {listing.target}", listing.size))
    writer.update(name, merge, envelope)
    return [(listing, listing.digest not in present) for listing in listings]


def _copy(
    source: Registry, writer: Writer, listing: Listing, work: Path, progress: Progress
) -> None:
    def download(blob: Blob) -> None:
        with source.download(blob, files[blob], progress):
            pass

    files = {blob: work / blob.sha256 for blob in (listing.record, *listing.blobs)}
    in_parallel(download, files, 4)
    writer.upload(files)
    for path in files.values():
        path.unlink(missing_ok=True)
