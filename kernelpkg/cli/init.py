"""`kernelpkg init`"""

import os
import re
import shlex
from pathlib import Path

import click
import tomli_w

from build_farm.infer_signatures import infer_signatures
from build_farm.plan.matrix import cell_for_host
from build_farm.toolchains.find import find_toolchains
from kernelpkg import log, writable
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish
from kernelpkg.errors import HostError, InputError
from kernelpkg.files import write_atomically, writing_to
from kernelpkg.host.probe import find_host
from kernelpkg.model import refs
from kernelpkg.model.arch import Arch, parse_archs, ptx_error
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import FILE_NAME, Manifest
from kernelpkg.model.signature import format_signature
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.local import bind

_ANY_ARCH = Arch(8, 0)  # for a machine with no GPU: signatures are the same on every arch


@click.command("init")
@click.argument("source", metavar="FILE.cu", type=click.Path(path_type=Path))
@click.option(
    "-I", "folders", multiple=True, metavar="FOLDER", help="A folder of headers. Repeatable."
)
@click.option("-D", "macros", multiple=True, metavar="NAME[=VALUE]", help="A macro. Repeatable.")
@options.arch
@options.as_json
def command(
    source: Path,
    folders: tuple[str, ...],
    macros: tuple[str, ...],
    arch: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write a module.toml for a CUDA source.

    The source is compiled, and each extern "C" kernel's signature is taken from the result.
    A folder named include beside the source is searched for headers.

    \b
    Example:
      kernelpkg init kernels/softmax.cu -D BLOCK=256
    """
    settings = load_settings()
    cache = Cache(settings)
    home = Path(os.path.realpath(source.parent))
    path = source.parent / FILE_NAME
    if os.path.lexists(path):
        raise InputError(f"{path} exists already", "remove it, or move the source to a new folder")
    include_dirs = [os.path.relpath(os.path.realpath(folder), home) for folder in folders]
    include_dirs += ["include"] * (home / "include").is_dir()
    if error := ptx_error(arch):
        raise error
    manifest = Manifest(
        name=re.sub(r"[^\w.-]|^[.-]", "_", source.stem, flags=re.A)[:100] or "module",
        version="0.1.0",
        sources=(source.name,),
        include_dirs=tuple(dict.fromkeys(include_dirs)),
        flags=tuple(f"-D{macro}" for macro in macros),
        archs=parse_archs(arch),
    )
    sources = bind(manifest, {refs.OWN: str(home)})
    host = Host(manifest.archs[0]) if manifest.archs else _this_host(settings)
    writable.check_file(path)
    kernels = infer_signatures(cell_for_host(sources, host, find_toolchains(cache)), cache)
    table = manifest._replace(kernels=kernels).to_table()
    with writing_to(path.parent):
        write_atomically(path, tomli_w.dumps(table).encode())
    if not as_json:
        click.echo("\n".join(format_signature(*kernel) for kernel in kernels.items()))
        log.info(f"wrote {path}; `kernelpkg build {shlex.quote(str(path))}` builds it")
    finish({"path": str(path), "manifest": table}, as_json)


def _this_host(settings: Settings) -> Host:
    try:
        return find_host(settings)
    except HostError:
        return Host(_ANY_ARCH)
