"""Copy bundles from one registry to another, byte for byte."""

from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import MissError
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.model.lockfile import Pins
from kernelpkg.registry.reader import Progress, Registry, Track
from kernelpkg.registry.trust import Envelope
from kernelpkg.registry.writer import Writer
from kernelpkg.threads import in_parallel


def mirror_module(
    source: Registry, writer: Writer, name: str, pins: Pins, work: Path, track: Track
) -> list[tuple[Listing, bool]]:
    """Copy a module's bundles, or only those pinned. Return each, and whether it was copied."""
    envelope = source.envelope(name)
    theirs = _selection(source, name, envelope, pins)
    current = writer.current(name)
    before = current.index if current else Index(name)
    # A mirror with the source's signatures has no yanks of its own, so it follows an undo.
    is_copy = (
        envelope is not None
        and current is not None
        and not writer.signs
        and bool(envelope.signatures.keys() & current.signatures.keys())
        and theirs.serial > before.serial
    )

    def merge(index: Index) -> Index:
        if is_copy:
            others = (yank for yank in index.yanks if yank.version not in theirs.versions)
            index = index._replace(yanks=tuple(others))
        for listing in theirs.bundles:
            for version in listing.versions:
                writer.check_label(before, version, source.record(name, listing))
            index = index.with_listing(listing)
        for yank in theirs.yanks:
            index = index if yank in index.yanks else index.with_yank(yank)
        return index

    after = merge(before)  # raises for a version in use, before anything is copied
    for yank in before.yanks:
        if yank.version in theirs.versions and yank not in theirs.yanks:
            fate = "kept, until `kernelpkg yank --undo`" if yank in after.yanks else "dropped"
            log.warn(f"{name}: {yank}; the source has no such yank, and the mirror's is {fate}")
    copied = []
    for listing in theirs.bundles:
        is_there = bool(before.bundles) and writer.registry.holds(listing)
        if not is_there:
            _copy(source, writer, listing, work, track(f"{name} {listing.target}", listing.size))
        copied.append((listing, not is_there))
    writer.update(name, merge, envelope)
    return copied


def _selection(source: Registry, name: str, envelope: Envelope | None, pins: Pins) -> Index:
    """Return the index to copy. From an untrusted one, take only the lock file's versions."""
    index = envelope.index if envelope else Index(name)
    vouched = envelope is not None and source.is_vouched(envelope, locked=pins is not None)
    for reason in index.skipped:
        log.warn(f"{name}: a bundle is not copied: {reason}")
    if pins is None:
        return index
    labels: dict[str, tuple[str, ...]] = {}
    for pin in pins:
        if pin.name == name:
            labels[pin.digest] = (*labels.get(pin.digest, ()), pin.version)
    listings = [listing for listing in index.bundles if listing.digest in labels]
    if len(listings) < len(labels):
        raise MissError(
            f"{source.url} lacks some of the lock file's bundles of {name}",
            "mirror from the registry that the lock file was made against",
        )
    if not vouched:
        return Index(name, 0, tuple(b._replace(versions=labels[b.digest]) for b in listings))
    return index._replace(bundles=tuple(listings), yanks=tuple(index.yanks_of(listings)))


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
