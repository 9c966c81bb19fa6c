"""Check that a recorded module is built against the headers that it was recorded with.

A recording holds a module's generated files, and only names those of installed packages.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from kernelpkg import log
from kernelpkg.errors import InputError
from kernelpkg.files import read_bounded, read_users_file
from kernelpkg.host.facts import package_version
from kernelpkg.model import codec, limits, refs
from kernelpkg.model import manifest as manifests
from kernelpkg.model.identity import Inputs, summarise
from kernelpkg.model.manifest import Manifest
from kernelpkg.model.names import check_member
from kernelpkg.sources.find import LABEL_FILE, Spec, from_file

HEADER = "# Written by `kernelpkg record`."  # the first line of a recorded manifest
FILE_NAME = "recorded.json"
POINTER = "manifest-path"  # in a recorded module's folder, if its manifest is further down

_VERSION_IN_HEADER = re.compile(rf"{re.escape(HEADER)} Build it with FlashInfer (\S+)\.".encode())


def manifest_in(folder: Path) -> Path:
    """Return a recorded module's manifest or label file. With `../`, it is in a subfolder."""
    if os.path.isfile(folder / LABEL_FILE):
        return folder / LABEL_FILE
    try:
        return folder / check_member(
            read_bounded(folder / POINTER, limits.MIB).decode().strip("\n")
        )
    except (OSError, ValueError):
        return folder / manifests.FILE_NAME


def encode_inputs(manifest: Manifest, inputs: Inputs, requires: Mapping[str, str] = {}) -> bytes:
    """Return the content of `recorded.json`: the label, and what the build had of packages.

    That is the files that it read, and the releases that its bundle `requires`.
    """
    files = {r: d for r, d in inputs.files.items() if refs.split(r)[0] not in (None, refs.OWN)}
    packages = {n.partition(":")[2]: v for n, v in requires.items() if n.startswith("package:")}
    document = {"version": manifest.version, "files": files}
    return codec.encode(document | ({"packages": packages} if packages else {}))


def is_for_other_packages(manifest: Path) -> bool:
    """Return True if a module was recorded with packages that are absent or differ here.

    A JIT's module is built with whichever are here, as after a patch to one of its headers.
    """
    try:
        sources, path = from_file(manifest).sources, manifest.with_name(FILE_NAME)
        if sources is None or sources.manifest.generated or not path.is_file():
            return False
        _, files, packages = _read_inputs(path)
        releases = {name: package_version(name) for name in packages}
        return releases != packages or bool(sources.changed_files(files))
    except InputError:
        return True


def check_recorded(spec: Spec, label: str | None, publishing: bool) -> None:
    """Warn if a package's files have changed since the recording, or refuse to publish.

    Publishing would give the recorded label to other sources. No pod could use the bundle, and
    the registry would then refuse the right one.
    """
    if not (spec.sources and (spec.sources.manifest.generated or _has_header(spec))):
        return
    path = Path(spec.sources.roots[refs.OWN], FILE_NAME)
    if not path.is_file():
        _check_header(spec)
        return
    version, files, _ = _read_inputs(path)
    if changed := spec.sources.changed_files(files):
        roots = sorted({root for change in changed for root in refs.roots_in(change)})
        message = (
            f"{spec.name} was recorded as {version} with other files than those of "
            f"{', '.join(map(_installed, roots))} here: {summarise(changed)}"
        )
        if publishing and (label or spec.version) == version:
            raise InputError(
                message,
                "build it where the recorded packages are installed, or give these sources a "
                f"label of their own with --label {version.partition('+')[0]}+patched",
            )
        log.warn(message)


def _read_inputs(path: Path) -> tuple[str, dict[str, str], dict[str, str]]:
    """Return the label, the files and the packages' releases in a `recorded.json`."""

    def read(document: codec.Json) -> tuple[str, dict[str, str], dict[str, str]]:
        files, packages = document["files"], document.get("packages", {})
        return (
            document["version"],
            codec.expect_table(files, str),
            codec.expect_table(packages, str),
        )

    return codec.decode(read_users_file(path, limits.RECORD_BYTES), str(path), read)


def _has_header(spec: Spec) -> bool:
    path = Path(spec.argument)
    return path.is_file() and read_bounded(path, len(HEADER)).startswith(HEADER.encode())


def _check_header(spec: Spec) -> None:
    """Warn by the version in the manifest's first line, in a recording with no `recorded.json`."""
    recorded = _VERSION_IN_HEADER.match(read_users_file(Path(spec.argument), limits.MIB))
    if recorded and (here := _installed("flashinfer")).split()[-1].encode() != recorded[1]:
        log.warn(f"{spec.name} was recorded with FlashInfer {spec.version}, and this is {here}")


def _installed(package: str) -> str:
    version = package_version(package) or package_version(f"{package}-python")
    return f"{package} {version}" if version else package
