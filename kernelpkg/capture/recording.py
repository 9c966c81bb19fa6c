"""Write a recording: a folder for each module, with its manifest and its files."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tomli_w

from kernelpkg.capture.secrets import name_of_secret_in
from kernelpkg.capture.temporary import DRAFT, sweep, temporary_folder
from kernelpkg.errors import InputError
from kernelpkg.files import unique_name, writing_to
from kernelpkg.model import codec
from kernelpkg.model.lockfile import Pin
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.model.names import slug
from kernelpkg.sources.find import LABEL_FILE
from kernelpkg.sources.local import bind
from kernelpkg.sources.recorded import HEADER, POINTER, manifest_in

# The version of each bundle of a recording's modules: by its folder in the cache or, for one that
# a registry has under that version already, by its pin.
Bundles = dict[Path | Pin, str]


class Recorded(NamedTuple):
    """One module to write. A manifest with no version is labelled with a hash of its content."""

    manifest: Manifest
    files: Iterable[tuple[str, bytes]]
    within: str = ""  # the subfolder of its manifest, if it has files above that


class Label(NamedTuple):
    """A module that was asked for as `name==version`. It has no sources to write."""

    name: str
    version: str


def prepare_output(out: Path) -> None:
    """Make the recording's folder, and raise a HostError now if it cannot be written later."""
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        sweep(out, DRAFT)
        with temporary_folder(out, DRAFT) as trial:
            (trial / FILE_NAME).write_text(HEADER)


def write_module(
    module: str, variants: Mapping[str, Recorded | Label], out: Path, secrets: Mapping[str, str]
) -> list[Path]:
    """Replace the earlier recording of one module in `out`, and return the new manifests' paths.

    `variants` are given by identity. The old folders go only when the new ones are complete.
    """
    name = slug(module)
    old = [*out.glob(name), *out.glob(f"{name}+*")]
    for folder in old:
        if not _is_untouched_recording(folder):
            raise InputError(f"{folder} is in the way, and is not a recording", "choose another -o")
    names = [f"{name}+{identity[:8]}" for identity in variants] if len(variants) > 1 else [name]
    with writing_to(out), temporary_folder(out, DRAFT) as draft:
        for variant, folder_name in zip(variants.values(), names, strict=True):
            _write_folder(variant, draft / folder_name, secrets)
        for folder in old:
            folder.rename(draft / unique_name())
        for folder_name in names:
            (draft / folder_name).rename(out / folder_name)
    return [manifest_in(out / folder_name) for folder_name in names]


def secret_error(name: str, content: bytes, secrets: Mapping[str, str]) -> InputError | None:
    """Return an error if a file's name or content holds a secret."""
    if secret := name_of_secret_in(os.fsencode(name), secrets):
        name = "a file's name"
    elif not (secret := name_of_secret_in(content, secrets)):
        return None
    return InputError(
        f"{name} holds the value of {secret}", f"record again with {secret} unset or changed"
    )


def _write_folder(module: Recorded | Label, folder: Path, secrets: Mapping[str, str]) -> None:
    def write(name: str, content: bytes) -> None:
        if error := secret_error(name, content, secrets):
            raise error
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    if isinstance(module, Label):
        text = tomli_w.dumps({"format": codec.FORMAT, **module._asdict()})
        write(LABEL_FILE, f"{HEADER}\n{text}".encode())
        return
    for name, content in module.files:
        write(name, content)
    manifest = module.manifest
    if not manifest.version:  # a registry never rebinds a label, so each content gets its own
        manifest = manifest._replace(version=f"0+{bind(manifest, {'.': str(folder)}).key[:12]}")
    path, table = os.path.join(module.within, FILE_NAME), manifest.to_table()
    write(path, f"{HEADER}\n{_note_of(manifest.patches)}{tomli_w.dumps(table)}".encode())
    if module.within:
        write(POINTER, os.fsencode(f"{path}\n"))


def _note_of(patches: Sequence[str]) -> str:
    """Return a line that tells the patches that a module came with from those added later."""
    return f"# It came with its patches ({codec.digest_of(patches)[:12]}).\n" if patches else ""


def _is_untouched_recording(folder: Path) -> bool:
    """Return True if `record` wrote this folder and no patch has been added since."""
    try:
        text = manifest_in(folder).read_text(errors="replace")
        if not re.search(r"^\s*patches\s*=", text, re.M):
            return text.startswith(HEADER)
        note = _note_of(tomllib.loads(text).get("patches", ()))
    except (OSError, ValueError):
        return False
    return bool(note) and text.startswith(f"{HEADER}\n{note}")


def holds_recording(out: Path) -> bool:
    return any(manifest_in(folder).is_file() for folder in out.glob("*"))
