from typing import Any

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.cli import options
from kernelpkg.cli.supplying import report
from kernelpkg.errors import MissError
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import read_pins
from kernelpkg.supply.apps import wants_of, with_members
from kernelpkg.supply.status import ModuleStatus


@click.command("status")
@options.modules
@options.arch
@options.cuda
@options.lock
@options.as_json
def command(modules: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Say whether modules are ready. Reads local state alone.

    Exits 0 only if all are, so it can serve as a readiness probe.

    \b
    Example:
      kernelpkg status topk ./my_kernels
    """
    settings = load_settings(**flags)
    cache, pins = Cache(settings), read_pins(settings.lock)

    def check(status: ModuleStatus) -> ModuleStatus:
        try:
            found = look_up(cache, status.wanted, status.host, pins)
        except MissError as error:
            return status._replace(error=error)
        if found.entry:
            return status.having(found.entry, "cache")
        hint = f"`{status.wanted.command('prewarm')}` gets it"
        return status._replace(error=MissError(found.reason, hint))

    wants = wants_of(modules, settings._replace(registry=()))
    report(with_members(lambda some: list(map(check, some)), wants, cache), as_json)
