from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.capture.child import Command, exit_like
from kernelpkg.capture.declared import with_declared
from kernelpkg.capture.inputs import find_modules, read_settings
from kernelpkg.capture.run import run, run_unobserved
from kernelpkg.cli import options, run_report
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import print_error
from kernelpkg.cli.wrapper import Wrapper, try_to_print_json
from kernelpkg.fleet.monitor import Monitor
from kernelpkg.fleet.push import Pusher, trusting
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec, check_app_name

if TYPE_CHECKING:
    from kernelpkg.supply.supplier import Supplier


@click.command("run", cls=Wrapper)
@options.modules
@options.host_and_sources
@click.option("--shipped-tuning", is_flag=True, help="Use tuning results from other GPUs.")
@click.option(
    "--require-warm", is_flag=True, help="Exit 1 if anything was compiled, tuned or fetched."
)
@click.option("--push", is_flag=True, help="Add what is compiled or tuned to the APP.")
@options.key
@click.option("--health-url", metavar="URL", help="The start has settled when this answers.")
@click.option(
    "--metrics",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the counts and seconds here, for Prometheus.",
)
@options.as_json
def command(
    modules: Many,
    require_warm: bool,
    push: bool,
    keys: Many,
    health_url: str | None,
    metrics: Path | None,
    as_json: bool,
    argv: list[str],
    **flags: Any,
) -> None:
    """Start a command from a recording or an APP, and say whether it was warm.

    Serves the JITs' modules, and seeds the other caches. Passes on signals and the exit status.
    With no MODULE, it takes the lock file's modules, if there is one. With --json, the
    command's output goes to stderr.

    \b
    Example:
      kernelpkg run ./recorded --registry ./registry -- vllm serve MODEL
      kernelpkg run chat --registry ./registry --push -- vllm serve MODEL
    """
    settings, fault = read_settings(flags)
    _check_push(modules, push, keys, settings)
    settings = trusting(settings, keys) if keys else settings
    given = flags | {"trusted_keys": keys}
    flagged = {f"KERNELPKG_{name.upper()}" for name, value in given.items() if value}
    variables = {k: v for k, v in settings.to_environment().items() if k in flagged}
    users = Command(argv, variables, as_json)
    adapters = () if fault else with_declared(ADAPTERS)
    pusher = Pusher(modules[0], keys, adapters, settings) if push else None
    monitor = Monitor(settings.settle_time, health_url, metrics, pusher)
    if fault:
        report = run_unobserved(users, fault, dict.fromkeys(modules, fault.message))
    else:
        specs, damaged = find_modules(modules[1:] if push else modules, adapters, settings)
        if push:  # its APP is never taken for a folder of the same name
            specs = [Spec(modules[0], argument=modules[0]), *specs]
        report = run(users, specs, adapters, lambda: _supplier(settings), settings, monitor)
        report = report._replace(unused={**damaged, **report.unused})
    monitor.close(report)
    is_refused = require_warm and not report.is_warm and not report.ending.failed
    result = {"ok": not (is_refused or report.ending.status), **run_report.to_json(report)}
    result |= {"push": pusher.outcome} if pusher else {}
    is_lost = as_json and not try_to_print_json(result)
    if not as_json:
        run_report.print_report(report)
    if is_refused:
        print_error(run_report.not_warm_error(report, argv, settings))
    exit_like(report.ending, failed=is_refused or is_lost)


def _check_push(modules: Many, push: bool, keys: Many, settings: Settings) -> None:
    if keys and not push:
        raise click.UsageError("--key needs --push")
    if push and not (modules and settings.registry):
        raise click.UsageError("--push needs an APP and a --registry")
    if push and settings.lock:
        raise click.UsageError("--push cannot be used under a lock file, which pins the APP")
    if push:
        check_app_name(modules[0])


def _supplier(settings: Settings) -> "Supplier":
    from kernelpkg.cli.supplying import new_supply  # a start from the cache needs none

    return new_supply(settings)
