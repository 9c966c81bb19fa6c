import functools
import signal
from pathlib import Path
from typing import Any

import click

from kernelpkg.cache.layers import Cache
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.supplying import new_supply, report
from kernelpkg.settings import Settings, load_settings
from kernelpkg.supply.apps import wants_of, with_members
from kernelpkg.supply.worker import Worker, tidy


@click.command("prewarm")
@options.modules
@options.host_and_sources
@options.dry_run
@options.as_json
@click.option("--job", hidden=True, type=click.Path(path_type=Path))
def command(modules: Many, dry_run: bool, as_json: bool, job: Path | None, **flags: Any) -> None:
    """Download, build what is missing, and verify.

    Exits 0 only if every module is then ready. Under a lock file it never builds.

    \b
    Example:
      kernelpkg prewarm topk ./my_kernels --arch 9.0
    """
    settings = load_settings(**flags)
    if job:
        _run_worker(job.absolute(), settings)
        return
    for layer in () if dry_run else Cache(settings).own_layers:
        tidy(layer)
    supply = new_supply(settings, dry_run)
    downloaded = with_members(supply.download, wants_of(modules, settings), Cache(settings))
    report(supply.build(downloaded), as_json)


def _run_worker(claim: Path, settings: Settings) -> None:
    """Be the background worker that `kernelpkg.get()` starts on a miss."""
    # An orderly exit would wait for the compilers. They end with this process in any case.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    Worker(claim, functools.partial(new_supply, settings), settings.timeout).run()
