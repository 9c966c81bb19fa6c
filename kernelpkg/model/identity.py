"""A module's identity, which has two parts. Neither needs a compiler to check.

The *recipe* is the manifest with its sources' hashes; its own hash is the key of its bundles.
A bundle's *inputs* are the headers that the compiler read, and those it looked for and missed.
"""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import NamedTuple

from kernelpkg.model import codec
from kernelpkg.model.codec import Json
from kernelpkg.model.manifest import Manifest

_AXES = ("archs", "any_arch", "cuda", "torch")
_NOT_IN_RECIPE = ("name", "version", *_AXES, "registry", "public_key")


def recipe_of(manifest: Manifest, digests: Mapping[str, str]) -> Json:
    """Return a manifest's recipe. `digests` is `Sources.digests`."""
    recipe = {k: v for k, v in manifest.to_table(flags=list).items() if k not in _NOT_IN_RECIPE}
    if manifest.kind == "files":
        recipe["sources"] = {".": codec.digest_of(digests)}
    else:
        recipe["sources"] = {ref: digests[ref] for ref in manifest.sources}
    recipe["patches"] = [digests[ref] for ref in manifest.patches]
    recipe["embedded_cubins"] = {k: digests[ref] for k, ref in manifest.embedded_cubins.items()}
    return codec.without_empty(recipe)


def recipe_differences(built: Json, local: Json) -> list[str]:
    """List the differences between two recipes, in words."""
    found: list[str] = []
    for field in sorted(built.keys() | local.keys()):
        old, new = built.get(field), local.get(field)
        if old == new:
            continue
        if isinstance(old or {}, dict) and isinstance(new or {}, dict):
            found += _table_differences(field, old or {}, new or {})
        elif field == "patches":
            found.append("the patches differ")
        elif isinstance(old or [], list) and isinstance(new or [], list):
            found.append(_list_difference(field, old or [], new or []))
        else:
            found.append(f"{field} was {old}, and is {new}")
    return found


def _table_differences(field: str, old: Json, new: Json) -> Iterable[str]:
    prefix = "" if field == "sources" else f"{field}: "
    for name in sorted(old.keys() | new.keys()):
        if old.get(name) != new.get(name):
            verb = "was added" if name not in old else "differs" if name in new else "was removed"
            yield f"{prefix}{'the content' if name == '.' else name} {verb}"


def _list_difference(field: str, old: list[object], new: list[object]) -> str:
    removed = " ".join(str(item) for item in old if item not in new)
    added = " ".join(str(item) for item in new if item not in old)
    changes = filter(None, (removed and f"{removed} removed", added and f"{added} added"))
    return f"{field} differ: {', '.join(changes) or 'in their order'}"


class Absent(NamedTuple):
    """Headers that were in none of `folders`. If one appears there, the compiler would read it."""

    folders: tuple[str, ...]
    names: tuple[str, ...]


class Inputs(NamedTuple):
    """What a build read. `files` has each ref's hash, from before any patch was applied."""

    files: Mapping[str, str] = MappingProxyType({})
    absent: tuple[Absent, ...] = ()

    def to_json(self) -> Json:
        absent = [{"folders": list(a.folders), "names": list(a.names)} for a in self.absent]
        return codec.without_empty({"files": dict(self.files), "absent": absent})

    @staticmethod
    def from_json(value: object) -> "Inputs":
        document = codec.expect(value, dict)
        return Inputs(
            codec.expect_table(document.get("files", {}), str),
            tuple(
                Absent(codec.expect_list(a["folders"], str), codec.expect_list(a["names"], str))
                for a in codec.expect_list(document.get("absent", []), dict)
            ),
        )


def conflicting_files(one: Mapping[str, str], other: Mapping[str, str]) -> list[str]:
    """Return the files that two builds both read, but with different content."""
    return sorted(ref for ref, digest in one.items() if other.get(ref, digest) != digest)


def summarise(reasons: list[str], most: int = 3) -> str:
    more = f"; and {len(reasons) - most} more" if len(reasons) > most else ""
    return "; ".join(reasons[:most]) + more
