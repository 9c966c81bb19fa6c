from pathlib import Path
from typing import Any

import click

from kernelpkg.cache import heartbeat
from kernelpkg.cache.scratch import discard
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.supplying import new_supply, report
from kernelpkg.errors import KernelpkgError
from kernelpkg.runtime.job import Job, lower_session_priority
from kernelpkg.settings import Settings, load_settings
from kernelpkg.supply.status import ModuleStatus, wants_of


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
        _run_job(Job(job), settings)
        return
    supply = new_supply(settings, dry_run)
    report(supply.build(supply.download(wants_of(modules, settings))), as_json)


def _run_job(job: Job, settings: Settings) -> None:
    """Run the background job that `kernelpkg.get()` starts on a miss."""
    with heartbeat.beating(job.claim, settings.timeout):
        try:
            supply = new_supply(settings)
            (status,) = supply.download([ModuleStatus(*job.read_request())])
            if status.entry is None:
                lower_session_priority()
                (status,) = supply.build([status], retry_failed=False)
            if status.entry is None and status.error:
                raise status.error
        except KernelpkgError as error:
            job.record_failure(error)
            raise
    discard(job.claim.parents[2], job.claim.parent)
