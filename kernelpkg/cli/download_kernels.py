from typing import Any

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.supplying import new_supply, report
from kernelpkg.settings import load_settings
from kernelpkg.supply.apps import wants_of, with_members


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

    An APP comes with its modules. With no MODULE: those of the lock file, or else the built-in
    ones.

    \b
    Example:
      kernelpkg download-kernels topk --registry https://kernels.example.com
      kernelpkg download-kernels --lock kernelpkg.lock --arch 9.0 --cuda 13.0
    """
    settings = load_settings(**flags)
    download = new_supply(settings, dry_run).download
    report(with_members(download, wants_of(modules, settings, cpu), Cache(settings)), as_json)
