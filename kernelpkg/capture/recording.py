"""What a command added to a cache, as a `files` module that is bound to this host."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import tomli_w

from kernelpkg import log
from kernelpkg.adapters.tools import Tool
from kernelpkg.capture.folder import Folder, copy
from kernelpkg.errors import HostError, InputError
from kernelpkg.files import unique_name, writing_to
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.model.names import slug
from kernelpkg.sources.local import bind

_HEADER = "# Written by `kernelpkg record`.\n"


def captured(folders: Sequence[Folder]) -> dict[str, Path]:
    """Each entry that was added to, whole."""
    files: dict[str, Path] = {}
    for folder in reversed(folders):
        tool = folder.tool
        entries = set(map(tool.entry_of, filter(tool.holds, folder.added())))
        files |= {n: folder.path / n for n, _ in folder.scan() if tool.entry_of(n) in entries}
    return files


def write_module(
    tool: Tool, files: dict[str, Path], host: Host, out: Path, prefix: str, version: str | None
) -> Path:
    """Write a module's folder in `out`, in place of an earlier recording. Returns its manifest."""
    name = f"{prefix}/{tool.name}"
    manifest = Manifest(
        name,
        version or "0",
        ("files",),
        kind="files",
        archs=(host.arch._replace(suffix=""),),
        generated=True,
        requires=_binding(tool, host),
    )
    target, draft = out / slug(name), out / f".{unique_name()}"
    if os.path.lexists(target) and not _is_recording(target):
        raise InputError(f"{target} is in the way, and is not a recording", "choose another -o")
    try:
        with writing_to(out):
            for member, source in files.items():
                copy(tool, source, draft / "new/files" / member, f"/{member}")
            if version is None:  # a registry never rebinds a label, so each content gets its own
                key = bind(manifest, {".": str(draft / "new")}).key
                manifest = manifest._replace(version=f"0+{key[:12]}")
            (draft / "new" / FILE_NAME).write_text(_HEADER + tomli_w.dumps(manifest.to_table()))
            if target.exists():
                target.rename(draft / "old")
            (draft / "new").rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return target / FILE_NAME


def _binding(tool: Tool, host: Host) -> dict[str, str]:
    requires = tool.requirements(host)
    if tool.is_tuning and "gpu" not in requires:
        raise HostError(
            f"{tool.name} holds tuning results, and the GPU's model is unknown",
            "declare it, as in KERNELPKG_GPU='NVIDIA H200'",
        )
    packages = [name for name in tool.binds if name.startswith("package:")]
    if packages and not requires.keys() & packages:
        log.warn(
            f"{tool.name} is bound to no library's version, since this Python has no "
            f"{packages[0].partition(':')[2]}; run kernelpkg from the command's own environment"
        )
    return requires


def _is_recording(folder: Path) -> bool:
    try:
        return (folder / FILE_NAME).read_bytes().startswith(_HEADER.encode())
    except OSError:
        return False
