"""`kernelpkg toolchain`"""

from collections.abc import Sequence

import click

from build_farm.toolchains.components import COMPONENTS
from build_farm.toolchains.find import survey
from build_farm.toolchains.install import install_for_platform, install_toolkit
from build_farm.toolchains.toolchain import Toolchain
from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.output import finish, print_table
from kernelpkg.model.arch import parse_cuda
from kernelpkg.model.platform import Platform
from kernelpkg.settings import load_settings


@click.group("toolchain")
def command() -> None:
    """List the CUDA compilers of this machine, or install one.

    \b
    Example:
      kernelpkg toolchain list
      kernelpkg toolchain install 13.0
    """


@command.command("list")
@options.cpu
@options.glibc
@options.as_json
def list_command(cpu: str | None, glibc: str | None, as_json: bool) -> None:
    """Show each compiler, and why it is or is not the default.

    \b
    Example:
      kernelpkg toolchain list --json
    """
    found = survey(Cache(load_settings()), platform=Platform(cpu, glibc))
    _report([(toolchain, reason or "the default") for toolchain, reason in found], as_json)
    if not found:
        click.echo("hint: `kernelpkg toolchain install 13.0` installs a compiler", err=True)


@command.command("install")
@click.argument("version")
@click.option(
    "--with",
    "extras",
    multiple=True,
    type=click.Choice([component.extra for component in COMPONENTS]),
    metavar="LIBRARY",
    help="Add an optional library, such as curand or cublas. Repeatable.",
)
@options.cpu
@options.glibc
@options.as_json
def install_command(
    version: str, extras: tuple[str, ...], cpu: str | None, glibc: str | None, as_json: bool
) -> None:
    """Install nvcc and NVRTC into the cache.

    CUDA 13 and later come from NVIDIA's wheels, and CUDA 12 from conda-forge. With --cpu or
    --glibc, it installs what `build` lacks for them: a g++, and that CPU's CUDA libraries.

    \b
    Example:
      kernelpkg toolchain install 12.8 --with curand
      kernelpkg toolchain install 13.0 --cpu aarch64 --glibc 2.28
    """
    settings = load_settings()
    cuda, cache = parse_cuda(version), Cache(settings)
    if platform := Platform(cpu, glibc):
        installed = install_for_platform(cuda, extras, platform, cache, settings)
    else:
        installed = install_toolkit(cuda, extras, cache, settings)
    _report([(toolchain, toolchain.problem or "installed") for toolchain in installed], as_json)


def _report(rows: Sequence[tuple[Toolchain, str]], as_json: bool) -> None:
    if not as_json:
        print_table(
            ("compiler", "origin", "path", "state"), ((t, t.origin, t.path, s) for t, s in rows)
        )
    documents = [
        {
            "compiler": toolchain.compiler,
            "version": toolchain.version or None,
            "origin": toolchain.origin,
            "path": toolchain.path,
            "usable": toolchain.problem is None,
            "state": state,
            "archs": list(map(str, sorted(toolchain.archs))),
            "libraries": list(toolchain.components),
        }
        for toolchain, state in rows
    ]
    finish({"toolchains": documents}, as_json)
