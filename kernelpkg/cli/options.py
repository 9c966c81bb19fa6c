"""Options that several commands share. Those named after a setting go to `load_settings`."""

import functools
import os
from collections.abc import Callable
from glob import escape, glob
from typing import Any, TypeVar

import click

from kernelpkg.model.platform import parse_cpu, parse_glibc
from kernelpkg.sources.find import builtin_names

F = TypeVar("F", bound=Callable[..., Any])
Many = tuple[str, ...]  # the value of a repeatable option

repeatable = functools.partial(click.option, multiple=True)


def _note_json(ctx: click.Context, _param: click.Parameter, value: bool) -> bool:
    ctx.meta["json"] = value  # so that a failure is reported as JSON too
    return value


def complete_module(_ctx: click.Context, _param: click.Parameter, start: str) -> list[str]:
    paths = (f"{path}/" if os.path.isdir(path) else path for path in glob(f"{escape(start)}*"))
    known = (*builtin_names(), *(path for path in paths if path.endswith(("/", ".toml"))))
    return sorted(name for name in known if name.startswith(start))


modules = click.argument("modules", nargs=-1, metavar="[MODULE]...", shell_complete=complete_module)
as_json = click.option(
    "--json", "as_json", is_flag=True, callback=_note_json, help="Print the result as JSON."
)
dry_run = click.option("--dry-run", is_flag=True, help="Show what would be done, and do nothing.")
registry = repeatable(
    "--registry", metavar="REGISTRY", help="A folder or an https, hf, s3 or oci URL. Repeatable."
)
_arch = functools.partial(repeatable, "--arch", "--sm", metavar="ARCH")
arch = _arch(help="A GPU arch, such as 9.0 or sm_100a, in place of this machine's. Repeatable.")
only_archs = _arch("archs", help="Only for this GPU arch. Repeatable.")
key = repeatable(
    "--key", "keys", metavar="FILE", type=click.Path(), help="Sign with this key. Repeatable."
)
cuda = click.option(
    "--cuda", "--cuda-version", "cuda", metavar="VERSION", help="The host's CUDA version."
)
lock = click.option(
    "--lock", metavar="FILE", type=click.Path(), help="Use only the bundles in this lock file."
)


def _one(parse: Callable[[str], str]) -> Callable[..., str | None]:
    """Return a callback that parses an option, and refuses a second value for it."""

    def callback(_ctx: click.Context, param: click.Parameter, texts: Many) -> str | None:
        if len(values := _each(parse, texts)) > 1:
            raise click.UsageError(f"--{param.name} takes one value; run the command for each")
        return values[0] if values else None

    return callback


def _each(parse: Callable[[str], str], texts: Many) -> Many:
    return tuple(dict.fromkeys(parse(item) for text in texts for item in text.split(",")))


cpu = repeatable(
    "--cpu",
    metavar="CPU",
    callback=_one(parse_cpu),
    help="For this CPU, x86_64 or aarch64, in place of this machine's.",
)
only_cpus = repeatable(
    "--cpu",
    "cpus",
    metavar="CPU",
    callback=lambda _ctx, _param, texts: _each(parse_cpu, texts),
    help="Only for this CPU, x86_64 or aarch64. Repeatable.",
)
glibc = repeatable(
    "--glibc",
    metavar="VERSION",
    callback=_one(parse_glibc),
    help="For systems with a glibc as old as this, such as 2.28.",
)


def host_and_sources(command: F) -> F:
    """Add --registry, --arch, --cuda and --lock to a command."""
    for option in (lock, cuda, arch, registry):
        command = option(command)
    return command
