"""Modules whose libraries supply their bundles, and so cannot be asked for as `name==version`.

A lock file says where their manifests are:

    [shipped]
    "mylib/gemm" = ["${mylib}/gemm/module.toml"]

A path that is in no package starts at the lock file's folder. A module with none comes with an APP.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from kernelpkg.errors import InputError
from kernelpkg.files import read_users_file
from kernelpkg.model import codec, limits, refs, user_toml
from kernelpkg.sources.find import Spec, find, find_all, read_pins
from kernelpkg.sources.local import VENDORED
from kernelpkg.sources.packages import package_folders, package_ref

MARK = "+shipped"  # ends the name of such a module's folder in a version of an APP


def is_shipped(spec: Spec) -> bool:
    """Return True for a module that has vendored bundles or a registry of its own."""
    sources = spec.sources
    return bool(sources and (sources.manifest.registry or os.path.isdir(sources.vendored)))


def is_recorded_as_shipped(manifest: Path) -> bool:
    """As `is_shipped`, for a recorded manifest. This needs none of the packages that it names."""
    text = read_users_file(manifest, limits.MANIFEST_BYTES)
    return b"\nregistry = " in text or manifest.with_suffix(VENDORED).is_dir()


def format_table(named: Iterable[Spec], in_apps: Iterable[Spec], lock: Path) -> bytes:
    """Return the text to add to a lock file, which is empty if it has no such module."""
    import tomli_w  # only `lock` needs it

    table: dict[str, set[str]] = {spec.name: set() for spec in in_apps}
    for spec in named:
        folder, file = os.path.split(os.path.abspath(spec.argument))
        path = os.path.join(os.path.realpath(folder), file)
        if not os.path.isfile(path):
            continue  # a built-in module
        ref = package_ref(path) or os.path.relpath(path, os.path.realpath(lock.parent))
        table.setdefault(spec.name, set()).add(ref)
    listed = {name: sorted(paths) for name, paths in sorted(table.items())}
    return f"\n{tomli_w.dumps({'shipped': listed})}".encode() if listed else b""


def read_table(lock: Path) -> dict[str, tuple[str, ...]]:
    """Return the manifests that a lock file lists for each of its shipped modules."""
    return codec.decode(
        read_users_file(lock, limits.LOCK_FILE_BYTES),
        str(lock),
        lambda d: {n: codec.expect_list(v, str) for n, v in dict(d.get("shipped", {})).items()},
        limits.LOCK_FILE_BYTES,
        user_toml.parse_toml,
    )


def locked_modules(lock: Path) -> list[Spec]:
    """Return a lock file's modules, each shipped one as its manifest if that is on this machine."""
    pins, table = read_pins(lock) or (), read_table(lock)
    found: dict[tuple[str, str, str], Spec] = {}
    for spec in find_all((), pins):
        if (paths := table.get(spec.name)) is None:
            found[spec.name, spec.version, ""] = spec
        elif paths:
            keys = {pin.key for pin in pins if (pin.name, pin.version) == (spec.name, spec.version)}
            local = (s for ref in paths for s in _read(ref, lock) if s.name == spec.name)
            own = [s for s in local if s.sources and s.sources.key in keys]
            found |= {(s.name, s.version, s.argument): s for s in own or [spec]}
    return list(found.values())


def _read(ref: str, lock: Path) -> Iterator[Spec]:
    root, rest = refs.split(ref)
    for top in [str(lock.parent)] if root in (None, refs.OWN) else package_folders(str(root)):
        with suppress(InputError):  # asking for it by its version then names the fault
            yield from find(os.path.join(top, rest))
