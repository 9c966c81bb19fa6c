"""`kernelpkg init`"""

import os
import re
import shlex
from pathlib import Path

import click
import tomli_w

from build_farm.infer_signatures import infer_manifest
from build_farm.plan.cell import Cell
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
from kernelpkg.model.signature import check_function, check_kernel_name, format_signature
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.local import bind

_ANY_ARCH = Arch(8, 0)  # for a machine with no GPU: signatures are the same on every arch


@click.command("init")
@click.argument(
    "files", metavar="FILE.cu...", nargs=-1, required=True, type=click.Path(path_type=Path)
)
@click.option(
    "-I", "folders", multiple=True, metavar="FOLDER", help="A folder of headers. Repeatable."
)
@click.option("-D", "macros", multiple=True, metavar="NAME[=VALUE]", help="A macro. Repeatable.")
@click.option(
    "--kernel",
    "kernels",
    multiple=True,
    metavar="NAME=FUNCTION",
    help="A template's instance in the first source, and a name for it. Repeatable.",
)
@options.arch
@options.as_json
def command(
    files: tuple[Path, ...],
    folders: tuple[str, ...],
    macros: tuple[str, ...],
    kernels: tuple[str, ...],
    arch: tuple[str, ...],
    as_json: bool,
) -> None:
    """Write a module.toml for CUDA sources, beside the first.

    They are compiled, and each kernel's signature is taken from the result. Sources with host code
    for tvm-ffi or torch get a manifest of that kind. A folder named include beside the first
    source is searched for headers.

    \b
    Example:
      kernelpkg init kernels/softmax.cu -D BLOCK=256
      kernelpkg init gemm.cu --kernel 'gemm_bf16=ns::gemm<__nv_bfloat16, 128>'
    """
    source = files[0]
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
    sources = (os.path.relpath(Path(os.path.realpath(f.parent), f.name), home) for f in files)
    functions = _functions(kernels)
    draft = Manifest(
        name=re.sub(r"[^\w.-]|^[.-]", "_", source.stem, flags=re.A)[:100] or "module",
        version="0.1.0",
        sources=tuple(dict.fromkeys(sources)),
        include_dirs=tuple(dict.fromkeys(include_dirs)),
        flags=tuple(f"-D{macro}" for macro in macros),
        archs=parse_archs(arch),
        kernels=dict.fromkeys(functions, ()),
        functions=functions,
        function_sources=dict.fromkeys(functions, source.name) if files[1:] else {},
    )
    bind(draft, roots := {refs.OWN: str(home)})  # names a missing source before anything is probed
    host = Host(draft.archs[0]) if draft.archs else _this_host(settings)
    writable.check_file(path)
    toolchains = find_toolchains(cache)

    def cell_of(manifest: Manifest) -> Cell:
        return cell_for_host(bind(manifest, roots), host, toolchains)

    manifest = infer_manifest(draft, cell_of, cache)
    table = manifest.to_table()
    with writing_to(path.parent):
        write_atomically(path, tomli_w.dumps(table).encode())
    if not as_json:
        lines = (format_signature(*kernel) for kernel in manifest.kernels.items())
        click.echo("\n".join(lines) or f'kind = "{manifest.kind}"')
        log.info(f"wrote {path}; `kernelpkg build {shlex.quote(str(path))}` builds it")
    finish({"path": str(path), "manifest": table}, as_json)


def _functions(kernels: tuple[str, ...]) -> dict[str, str]:
    functions = {}
    for text in kernels:
        name, equals, function = map(str.strip, text.partition("="))
        if not equals or name in functions:
            raise InputError(
                f"--kernel {text} has no name of its own",
                "write it as in --kernel 'gemm_f32=gemm<float, 128>'",
            )
        functions[check_kernel_name(name)] = check_function(name, function)
    return functions


def _this_host(settings: Settings) -> Host:
    try:
        return find_host(settings)
    except HostError:
        return Host(_ANY_ARCH)
