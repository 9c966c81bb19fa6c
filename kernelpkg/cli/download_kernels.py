from typing import Any

import click

from kernelpkg.cli import options
from kernelpkg.cli.supplying import new_supply, report
from kernelpkg.settings import load_settings
from kernelpkg.supply.status import wants_of


@click.command("download-kernels")
@options.modules
@options.host_and_sources
@options.cpu
@options.dry_run
@options.as_json
def command(
    modules: tuple[str, ...], cpu: str | None, dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Download the bundles that this host can run. Never compiles.

    With no MODULE: those of the lock file, or else the built-in ones.

    \b
    Example:
      kernelpkg download-kernels topk --registry https://kernels.example.com
      kernelpkg download-kernels --lock kernelpkg.lock --arch 9.0 --cuda 13.0
    """
    settings = load_settings(**flags)
    report(new_supply(settings, dry_run).download(wants_of(modules, settings, cpu)), as_json)
