"""A registry's index of one module: its bundles, their labels and what was yanked."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kernelpkg.errors import InputError
from kernelpkg.model import codec, names, refs
from kernelpkg.model.arch import Arch, parse_arch
from kernelpkg.model.bundle import Bundle, read_kind
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.host import Target
from kernelpkg.model.identity import conflicting_files, recipe_differences
from kernelpkg.model.yank import Yank


class Blob(NamedTuple):
    """A zstd frame that unpacks to `unpacked` bytes: the next `files` files of a part, joined."""

    sha256: str
    size: int
    unpacked: int
    files: int = 1
    arch: Arch | None = None


class Listing(NamedTuple):
    """One bundle in an index, with enough detail to reject it without fetching `bundle.json`."""

    digest: str
    versions: tuple[str, ...]
    key: str
    sources_id: str
    kind: str
    target: Target
    requires: Mapping[str, str]
    record: Blob
    blobs: tuple[Blob, ...]

    @property
    def size(self) -> int:
        return self.record.size + sum(blob.size for blob in self.blobs)


class Index(NamedTuple):
    """One module's index. `serial` grows with each change, so a client can refuse an older one."""

    name: str
    serial: int = 0
    bundles: tuple[Listing, ...] = ()
    yanks: tuple[Yank, ...] = ()
    skipped: tuple[str, ...] = ()  # why each listing that this release cannot read was left out

    @property
    def versions(self) -> list[str]:
        return list(dict.fromkeys(v for listing in self.bundles for v in listing.versions))

    def labelled(self, version: str) -> list[Listing]:
        return [listing for listing in self.bundles if version in listing.versions]

    def by_version(self) -> dict[str, list[Listing]]:
        """Return `labelled` for every version, in one pass."""
        found: dict[str, list[Listing]] = {}
        for listing in self.bundles:
            for version in listing.versions:
                found.setdefault(version, []).append(listing)
        return found

    def yanks_by_sources(self) -> dict[str, list[Yank]]:
        """Return the yanks of each `sources_id`, under any version that those sources have."""
        labelled = self.by_version()
        found: dict[str, list[Yank]] = {listing.sources_id: [] for listing in self.bundles}
        for yank in self.yanks:
            for sources_id in {listing.sources_id for listing in labelled.get(yank.version, ())}:
                found[sources_id].append(yank)
        return found

    def yanks_of(self, listings: Iterable[Listing]) -> list[Yank]:
        """Return the yanks of these bundles' sources. It reads the whole index."""
        ours = {listing.sources_id for listing in listings}
        versions = {v for b in self.bundles if b.sources_id in ours for v in b.versions}
        return [yank for yank in self.yanks if yank.version in versions]

    def with_listing(self, *added: Listing) -> "Index":
        """Add bundles. One that is listed already also keeps its earlier versions."""
        listings = {listing.digest: listing for listing in self.bundles}
        for new in added:
            old = listings.get(new.digest, new)
            versions = tuple(dict.fromkeys(old.versions + new.versions))
            listings[new.digest] = new._replace(versions=versions)
        return self._replace(bundles=tuple(listings.values()))

    def with_yank(self, *added: Yank) -> "Index":
        """Add yanks, each in place of any for the same version and archs."""
        replaced = {(yank.version, yank.archs) for yank in added}
        others = (yank for yank in self.yanks if (yank.version, yank.archs) not in replaced)
        return self._replace(yanks=(*others, *added))

    def without_yank(self, undone: Yank) -> "Index":
        """Take back a version's yanks: all of them, or only for the archs of `undone`."""
        kept = []
        for yank in self.yanks:
            if yank.version != undone.version:
                kept.append(yank)
            elif undone.archs and not yank.archs:
                raise InputError(f"{yank.version} is yanked for every arch", "leave out --arch")
            elif archs := tuple(arch for arch in yank.archs if not undone.covers(arch)):
                kept.append(yank._replace(archs=archs))
        if tuple(kept) == self.yanks:
            raise InputError(
                f"{self.name}=={undone.version} has no such yank",
                "`kernelpkg list --registry REGISTRY` shows the yanks",
            )
        return self._replace(yanks=tuple(kept))

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "serial": self.serial,
            "bundles": [_listing_to_json(listing) for listing in self.bundles],
            "yanks": [yank.to_json() for yank in self.yanks],
        }

    @staticmethod
    def from_json(value: object) -> "Index":
        document = expect(value, dict)
        listings, skipped = [], []
        for item in codec.expect_list(document["bundles"], dict):
            try:
                listings.append(_listing_from_json(item))
            except (KeyError, ValueError) as error:  # perhaps a kind or an arch of a later release
                skipped.append(error.message if isinstance(error, InputError) else str(error))
        return Index(
            names.check_name(expect(document["name"], str)),
            codec.expect_size(document["serial"]),
            tuple(listings),
            tuple(map(Yank.from_json, codec.expect_list(document["yanks"], dict))),
            tuple(skipped),
        )


def rebinding(published: Bundle, new: Bundle) -> list[str]:
    """List how `new`'s sources differ from `published`'s. If they do, it needs another version.

    Generated flags and files vary by target and CPU, so across those only the rest is compared.
    """
    differing = conflicting_files(published.inputs.files, new.inputs.files)
    same_requires = published.recipe.get("requires") == new.recipe.get("requires")
    same_cpu = published.requires.get("cpu") == new.requires.get("cpu")
    same_slot = same_requires and same_cpu and published.target == new.target
    if published.recipe.get("generated") and new.recipe.get("generated") and not same_slot:
        return [f"{ref} differs" for ref in differing if refs.split(ref)[0] != refs.OWN]
    found = recipe_differences(published.recipe, new.recipe)
    found += [f"{ref} differs" for ref in differing]
    same_tools = (published.built_with, published.requires) == (new.built_with, new.requires)
    if same_slot and same_tools and not found:
        # With the same compiler, target and host, a different file list means a shadowed header.
        moved = published.inputs.files.keys() ^ new.inputs.files.keys()
        found = [f"only one of them read {ref}" for ref in sorted(moved)]
    return list(dict.fromkeys(found))


def _listing_to_json(listing: Listing) -> Json:
    return listing._asdict() | {
        "target": codec.target_to_json(listing.target),
        "requires": dict(listing.requires),
        "record": _blob_to_json(listing.record),
        "blobs": [_blob_to_json(blob) for blob in listing.blobs],
    }


def _listing_from_json(document: Json) -> Listing:
    return Listing(
        digest=names.check_digest(expect(document["digest"], str)),
        versions=tuple(map(names.check_version, codec.expect_list(document["versions"], str))),
        key=names.check_digest(expect(document["key"], str)),
        sources_id=names.check_digest(expect(document["sources_id"], str)),
        kind=read_kind(document["kind"]),
        target=codec.target_from_json(expect(document["target"], dict)),
        requires=codec.expect_table(document["requires"], str),
        record=_blob_from_json(expect(document["record"], dict)),
        blobs=tuple(map(_blob_from_json, codec.expect_list(document["blobs"], dict))),
    )


def _blob_to_json(blob: Blob) -> Json:
    return blob._asdict() | {"arch": blob.arch and str(blob.arch)}


def _blob_from_json(document: Json) -> Blob:
    return Blob(
        names.check_digest(expect(document["sha256"], str)),
        codec.expect_size(document["size"]),
        codec.expect_size(document["unpacked"]),
        codec.expect_size(document["files"]),
        codec.optional(document, "arch", parse_arch),
    )
