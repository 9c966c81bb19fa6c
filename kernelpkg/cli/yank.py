import click

from kernelpkg import log
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import finish
from kernelpkg.errors import InputError
from kernelpkg.model.arch import parse_archs
from kernelpkg.model.names import split_pin
from kernelpkg.model.yank import Yank
from kernelpkg.registry import open_registry
from kernelpkg.registry.batch import open_writer
from kernelpkg.registry.releases import apply_yank
from kernelpkg.settings import load_settings
from kernelpkg.text import plain


@click.command("yank")
@click.argument("release", metavar="NAME==VERSION")
@click.option("--registry", required=True, metavar="REGISTRY", help="The registry to change.")
@options.only_archs
@click.option("--reason", default="", metavar="TEXT", help="What clients are told.")
@click.option("--undo", is_flag=True, help="Take a yank back.")
@options.key
@options.as_json
def command(
    release: str, registry: str, archs: Many, reason: str, undo: bool, keys: Many, as_json: bool
) -> None:
    """Withdraw a release, for all archs or some. Nothing is deleted.

    \b
    Example:
      kernelpkg yank topk==1.0.0 --registry ./registry --arch 9.0 --reason "hangs on H100"
      kernelpkg yank topk==1.0.0 --registry ./registry --undo
    """
    if not (undo or reason.strip()):
        raise click.UsageError("Missing option '--reason'.")
    if "==" not in release:
        raise InputError(
            f"{release!r} names no version",
            "write NAME==VERSION; `kernelpkg explain APP` numbers an APP's",
        )
    name, version = split_pin(release)
    yank = Yank(version, parse_archs(archs), plain(reason))
    if archs and not yank.archs:
        raise click.UsageError("--arch is empty. Leave it out to yank every arch.")
    apply_yank(open_writer(open_registry(registry, load_settings()), keys), name, yank, undo)
    log.info(f"{name}: " + (f"version {version} is restored" if undo else str(yank)))
    document = {"name": name, "undone": undo, **yank.to_json()}
    del document["sources"]
    finish(document, as_json)
