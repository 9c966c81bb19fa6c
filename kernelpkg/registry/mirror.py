"""Copy bundles from one registry to another, byte for byte."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import MissError, RegistryError
from kernelpkg.model import app
from kernelpkg.model.index import Blob, Index, Listing
from kernelpkg.model.lockfile import Pin, Pins
from kernelpkg.registry.reader import Progress, Registry, Track
from kernelpkg.registry.trust import Envelope
from kernelpkg.registry.writer import Writer
from kernelpkg.threads import in_parallel


def in_order(source: Registry, names: Collection[str]) -> list[str]:
    """Return `names` with the APPs last, so that no pod finds a version before its modules."""

    def is_app(name: str) -> bool:
        with suppress(RegistryError):  # copying it names the fault
            return source.is_app(_index(source, name))
        return False

    return [name for _, name in sorted(zip(in_parallel(is_app, names, 8), names, strict=True))]


def without_absent(source: Registry, pins: Collection[Pin], optional: Collection[str]) -> list[Pin]:
    """Return `pins`, less those of `optional` modules that `source` lacks, with a warning.

    A module that was published with one of these versions of an APP is never optional.
    """
    if not optional:
        return list(pins)
    names = sorted({pin.name for pin in pins})
    indexes = in_parallel(partial(_index, source), names, 8)
    digests = {pin.digest for pin in pins}
    versions = ((i.name, b) for i in indexes for b in app.newest_first(i) if b.digest in digests)
    records = (source.record(*version) for version in versions)
    members = {pin.name for record in records if record.is_app for pin in app.members(record)}
    listed = {listing.digest for index in indexes for listing in index.bundles}
    absent = {
        p for p in pins if p.name in optional and p.name not in members and p.digest not in listed
    }
    for name in sorted({pin.name for pin in absent}):
        log.warn(f"{name} is not copied whole: its package or its own registry must supply it")
    return [pin for pin in pins if pin not in absent]


def mirror_module(
    source: Registry, writer: Writer, name: str, pins: Pins, work: Path, track: Track
) -> list[tuple[Listing, bool]]:
    """Copy a module's bundles, or only those in `pins`. Return each, and whether it was copied."""
    envelope = source.envelope(name)
    current = writer.current(name)
    before = current.index if current else Index(name)
    theirs = _selection(source, name, envelope, pins, before)
    # A mirror with the source's signatures has no yanks of its own, so it follows an undo.
    is_copy = (
        envelope is not None
        and current is not None
        and not writer.signers
        and bool(envelope.signatures.keys() & current.signatures.keys())
        and theirs.serial > before.serial
    )
    versions = set(theirs.versions)

    def merge(index: Index) -> Index:
        if is_copy:
            index = index._replace(yanks=tuple(y for y in index.yanks if y.version not in versions))
        _check_labels(source, writer, theirs, index)
        known = {yank.fingerprint for yank in index.yanks}
        yanks = (yank for yank in theirs.yanks if yank.fingerprint not in known)
        return index.with_listing(*theirs.bundles).with_yank(*yanks)

    after = merge(before)  # raises for a version in use, before anything is copied
    at_source, kept = ({yank.fingerprint for yank in index.yanks} for index in (theirs, after))
    for yank in before.yanks:
        if yank.version in versions and yank.fingerprint not in at_source:
            fate = "kept, until `kernelpkg yank --undo`" if yank.fingerprint in kept else "dropped"
            log.warn(f"{name}: {yank}; the source has no such yank, and the mirror's is {fate}")
    copied = []
    # A blob that is there and not listed is copied again, or `prune` could take it for unused.
    listed = {blob for item in before.bundles for blob in (item.record, *item.blobs)}
    for listing in theirs.bundles:
        is_listed = listed.issuperset((listing.record, *listing.blobs))
        is_there = is_listed and writer.registry.holds(listing)
        if not is_there:
            source.record(name, listing)  # raises if the index misdescribes it
            _copy(source, writer, listing, work, track(f"{name} {listing.target}", listing.size))
        copied.append((listing, not is_there))
    writer.update(name, merge, envelope)
    return copied


def _index(source: Registry, name: str) -> Index:
    """Return a module's index, which may be empty, and is not yet checked for trust."""
    envelope = source.envelope(name)
    return envelope.index if envelope else Index(name)


def _check_labels(source: Registry, writer: Writer, theirs: Index, ours: Index) -> None:
    """Raise if a bundle that is new to `ours` takes a version that other sources have there."""
    labelled = ours.by_version()
    for version, listings in theirs.by_version().items():
        if present := labelled.get(version):
            digests = {listing.digest for listing in present}
            distinct = {listing.sources_id: listing for listing in present}.values()
            for listing in listings:
                if listing.digest not in digests:
                    writer.check_label(distinct, version, source.record(ours.name, listing))


def _selection(
    source: Registry, name: str, envelope: Envelope | None, pins: Pins, ours: Index
) -> Index:
    """Return the index to copy. From an untrusted one, take only the lock file's versions.

    It has the yanks of an APP's versions in `ours` too, or pods would go on taking the highest.
    """
    index = envelope.index if envelope else Index(name)
    vouched = envelope is not None and source.is_vouched(envelope, locked=pins is not None)
    for reason in index.skipped:
        log.warn(f"{name}: a bundle is not copied: {reason}")
    if pins is None:
        return index
    labels: dict[str, tuple[str, ...]] = {}
    for pin in pins:
        labels[pin.digest] = (*labels.get(pin.digest, ()), pin.version)
    listings = [listing for listing in index.bundles if listing.digest in labels]
    if len(listings) < len(labels):
        raise MissError(
            f"{source.url} lacks some of the lock file's bundles of {name}",
            "mirror from the registry that the lock file was made against",
        )
    if not vouched:
        return Index(name, 0, tuple(b._replace(versions=labels[b.digest]) for b in listings))
    copied = {listing.digest for listing in app.newest_first(ours)}
    yanks = index.yanks_of([*listings, *(b for b in index.bundles if b.digest in copied)])
    return index._replace(bundles=tuple(listings), yanks=tuple(yanks))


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
