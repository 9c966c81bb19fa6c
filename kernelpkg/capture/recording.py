"""Write a recording: a folder for each module, with its manifest and its files."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import tomli_w

from kernelpkg.capture.secrets import name_of_secret_in
from kernelpkg.capture.temporary import DRAFT, sweep, temporary_folder
from kernelpkg.errors import InputError
from kernelpkg.files import unique_name, writing_to
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.model.names import slug
from kernelpkg.sources.local import bind
from kernelpkg.sources.recorded import HEADER


class Recorded(NamedTuple):
    """One module to write. A manifest with no version is labelled with a hash of its content."""

    manifest: Manifest
    files: Iterable[tuple[str, bytes]]
    suffix: str = ""  # tells the folders of a module's variants apart


def prepare_output(out: Path) -> None:
    """Make the recording's folder, and raise a HostError now if it cannot be written later."""
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
        sweep(out, DRAFT)
        with temporary_folder(out, DRAFT) as trial:
            (trial / FILE_NAME).write_text(HEADER)


def write_module(variants: Sequence[Recorded], out: Path, secrets: Mapping[str, str]) -> list[Path]:
    """Replace the earlier recording of one module in `out`, and return the new manifests' paths.

    The old folders are moved away only when the new ones are complete.
    """
    name = slug(variants[0].manifest.name)
    old = [*out.glob(name), *out.glob(f"{name}+*")]
    for folder in old:
        if not _is_untouched_recording(folder):
            raise InputError(f"{folder} is in the way, and is not a recording", "choose another -o")
    names = [name + variant.suffix for variant in variants]
    with writing_to(out), temporary_folder(out, DRAFT) as draft:
        for variant, folder_name in zip(variants, names, strict=True):
            _write_folder(variant, draft / folder_name, secrets)
        for folder in old:
            folder.rename(draft / unique_name())
        for folder_name in names:
            (draft / folder_name).rename(out / folder_name)
    return [out / folder_name / FILE_NAME for folder_name in names]


def secret_error(name: str, content: bytes, secrets: Mapping[str, str]) -> InputError | None:
    """Return an error if a file's name or content holds a secret."""
    if secret := name_of_secret_in(os.fsencode(name), secrets):
        name = "a file's name"
    elif not (secret := name_of_secret_in(content, secrets)):
        return None
    return InputError(
        f"{name} holds the value of {secret}", f"record again with {secret} unset or changed"
    )


def _write_folder(module: Recorded, folder: Path, secrets: Mapping[str, str]) -> None:
    def write(name: str, content: bytes) -> None:
        if error := secret_error(name, content, secrets):
            raise error
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    for name, content in module.files:
        write(name, content)
    manifest = module.manifest
    if not manifest.version:  # a registry never rebinds a label, so each content gets its own
        manifest = manifest._replace(version=f"0+{bind(manifest, {'.': str(folder)}).key[:12]}")
    write(FILE_NAME, f"{HEADER}\n{tomli_w.dumps(manifest.to_table())}".encode())


def _is_untouched_recording(folder: Path) -> bool:
    """Return True if `record` wrote this folder and it lists no patches."""
    try:
        text = (folder / FILE_NAME).read_text(errors="replace")
    except OSError:
        return False
    return text.startswith(HEADER) and not re.search(r"^\s*patches\s*=", text, re.M)
