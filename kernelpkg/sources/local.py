"""A manifest, together with the local folders that hold its files."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.files import list_folder, read_users_file
from kernelpkg.model import codec, limits, refs, user_toml
from kernelpkg.model.arch import ptx_error
from kernelpkg.model.bundle import RECORD_NAME
from kernelpkg.model.codec import Json
from kernelpkg.model.identity import Absent, Inputs, recipe_of
from kernelpkg.model.manifest import FILE_NAME, Manifest, parse_manifest
from kernelpkg.model.names import check_member
from kernelpkg.sources.hashing import hash_source

VENDORED = ".bundles"  # in place of a manifest's suffix: the folder of its vendored bundles

_RECORD_ENTRY_BYTES = 90  # the least that `bundle.json` spends on a file, beside its name


class Sources(NamedTuple):
    """A module's local sources. Make one with `load_sources` or `bind`.

    `digests` has each named file's hash by ref or, in a `files` module, each file's by its path.
    """

    manifest: Manifest
    roots: Mapping[str, str]
    digests: Mapping[str, str]
    recipe: Json
    key: str
    vendored: str = ""  # where its vendored bundles are, if it has any

    def locate(self, ref: str) -> str:
        return refs.locate(ref, self.roots)

    def named_files(self) -> list[str]:
        """Return the ref of each file that the recipe key covers."""
        if self.manifest.kind != "files":
            return list(self.digests)
        return [refs.join(self.manifest.sources[0], member) for member in self.digests]

    def differences(self, inputs: Inputs) -> list[str]:
        """List how the local files differ from those that a build read. [] means they match."""
        try:
            found = self.changed_files(inputs.files)
            for absent in inputs.absent:
                found += (f"{ref} is new, and would be included" for ref in self._present(absent))
        except InputError as error:
            return [error.message]
        return found

    def changed_files(self, files: Mapping[str, str]) -> list[str]:
        return [
            f"{ref} {'differs' if digest else 'is missing'}"
            for ref, expected in files.items()
            if (digest := hash_source(refs.locate(ref, self.roots))) != expected
        ]

    def _present(self, absent: Absent) -> Iterator[str]:
        """Yield the absent headers that now exist. A listing is cheaper than a stat for each."""
        by_head: dict[str, list[str]] = {}
        for name in absent.names:
            by_head.setdefault(name.partition("/")[0], []).append(name)
        for folder in absent.folders:
            path = self.locate(folder)
            try:
                heads = by_head.keys() & {"", ".", "..", *os.listdir(path)}
            except PermissionError:
                heads = set(by_head)  # a folder can be searchable and not listable
            except (OSError, ValueError):
                continue
            for head in sorted(heads):
                for name in by_head[head]:
                    if os.path.isfile(os.path.join(path, name)):
                        yield refs.join(folder, name)


def load_sources(path: Path) -> Sources:
    """Read a manifest file. Its paths are relative to the folder that it is in."""
    data = read_users_file(path, limits.MANIFEST_BYTES)
    try:
        table = user_toml.parse_toml(data)
        sources = bind(parse_manifest(table), {refs.OWN: str(path.parent)}, path.stem + VENDORED)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", error.hint or "correct the manifest") from None
    # Not an error, since the module is still right for the archs that it names.
    if ptx := ptx_error(user_toml.texts_of(table.get("archs", []), "archs")):
        log.warn_once(f"{path}: {ptx.message}; {ptx.hint}")
    return sources


def bind(manifest: Manifest, roots: Mapping[str, str], vendored: str = "") -> Sources:
    """Turn a manifest's paths into refs, and hash the files that it names.

    `vendored` is the folder of its vendored bundles. A relative one starts at its own root.
    """
    roots = {name: os.path.realpath(folder) for name, folder in roots.items()}
    vendored = vendored and os.path.join(roots[refs.OWN], vendored)
    texts: list[str] = []

    def collect(text: str) -> str:
        texts.append(text)
        return text

    manifest.rewrite(collect, collect)
    for name in (name for text in texts for name in refs.roots_in(text)):
        if name not in roots:
            from kernelpkg.sources.packages import package_root  # most hits do not need it

            roots[name] = package_root(name, texts)
    if manifest.registry or manifest.public_key:
        from kernelpkg.sources import own_registry  # most hits do not need it

        manifest = own_registry.checked(manifest, roots[refs.OWN])

    def name_root(path: str) -> str:
        ref = refs.to_ref(path, roots) if path.startswith("/") else refs.tidy(path)
        if ref.startswith("/"):
            is_file = not os.path.isdir(ref)
            folder = os.path.realpath(refs.parent(ref) if is_file else ref)
            if refs.to_ref(folder, roots).startswith("/"):
                roots[str(1 + sum(name.isdecimal() for name in roots))] = folder
            ref = refs.to_ref(f"{folder}/{os.path.basename(ref)}" if is_file else folder, roots)
        return ref

    manifest = manifest.rewrite(name_root, str)
    manifest = manifest.rewrite(str, lambda flag: refs.contract(flag, roots))
    if stray := manifest.source_flags.keys() - manifest.sources:
        raise InputError(f"source_flags names {min(stray)}, which is not among the sources")
    if manifest.kind == "files":
        digests = _hash_folder(manifest, roots, vendored)
    else:
        named = (*manifest.sources, *manifest.patches, *manifest.embedded_cubins.values())
        digests = _hash_all({ref: refs.locate(ref, roots) for ref in named})
    recipe = recipe_of(manifest, digests)
    return Sources(manifest, roots, digests, recipe, codec.digest_of(recipe), vendored)


def _hash_named(path: str) -> str:
    if digest := hash_source(path):
        return digest
    if os.path.exists(path):
        raise InputError(f"cannot read {path}", "name a regular file that this user can read")
    siblings = list_folder(os.path.dirname(path))[:50]
    hint = user_toml.nearest(os.path.basename(path), siblings) if siblings else "check the path"
    raise InputError(f"{path} does not exist", hint)


def _hash_folder(manifest: Manifest, roots: Mapping[str, str], vendored: str) -> dict[str, str]:
    """Hash a `files` module, less vendored bundles and, in a shipped one, what pip compiles."""
    top = refs.locate(manifest.sources[0], roots)
    if len(manifest.sources) != 1 or not os.path.isdir(top):
        raise InputError("a files module's sources must be one folder", 'use sources = ["files"]')

    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    def is_left_out(path: str) -> bool:
        if path.endswith(VENDORED):
            return os.path.normpath(path) == vendored or _holds_bundles(path)
        return path.endswith("/__pycache__") and bool(manifest.registry or os.path.isdir(vendored))

    members: list[str] = []
    walk = os.walk(top, onerror=refuse, followlinks=True)
    for count, (folder, subfolders, files) in enumerate(walk):
        subfolders[:] = (name for name in subfolders if not is_left_out(f"{folder}/{name}"))
        members += (f"{folder}/{name}"[len(top) + 1 :] for name in files)
        if max(count, len(members)) > limits.BUNDLE_FILES:
            message = f"{top} holds more than the limit of {limits.BUNDLE_FILES:,} files or folders"
            raise InputError(message, "split it into several modules")
    if manifest.sources[0] == "." and FILE_NAME in members:
        members.remove(FILE_NAME)  # so that its version is not part of the key
    paths = {check_member(member): f"{top}/{member}" for member in sorted(members)}
    if sum(len(member) + _RECORD_ENTRY_BYTES for member in paths) > limits.RECORD_BYTES:
        message = f"the list of {top} would pass the limit of {limits.RECORD_BYTES >> 20} MiB"
        raise InputError(message, "split it into several modules")
    return _hash_all(paths)


def _holds_bundles(folder: str) -> bool:
    return any(os.path.isfile(f"{folder}/{name}/{RECORD_NAME}") for name in list_folder(folder))


def _hash_all(paths: Mapping[str, str]) -> dict[str, str]:
    """Hash the files in a table's values. Read none if they are too large for one bundle."""
    sizes = {path: _size_of(path) for path in paths.values()}
    if (total := sum(sizes.values())) > limits.BUNDLE_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"its files take {total / 2**30:,.1f} GiB, and the limit is "
            f"{limits.BUNDLE_BYTES >> 30} GiB; the largest is {largest}",
            "remove what does not belong, or split it into several modules",
        )
    return {name: _hash_named(path) for name, path in paths.items()}


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except (OSError, ValueError):
        return 0  # hashing it names the fault
