from typing import TYPE_CHECKING, Any

import click

from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.capture.child import Command, exit_like
from kernelpkg.capture.declared import with_declared
from kernelpkg.capture.inputs import find_modules, read_settings
from kernelpkg.capture.run import run, run_unobserved
from kernelpkg.cli import options, run_report
from kernelpkg.cli.output import print_error
from kernelpkg.cli.wrapper import Wrapper, try_to_print_json
from kernelpkg.settings import Settings

if TYPE_CHECKING:
    from kernelpkg.supply.supplier import Supplier


@click.command("run", cls=Wrapper)
@options.modules
@options.host_and_sources
@click.option("--shipped-tuning", is_flag=True, help="Use tuning results from other GPUs.")
@click.option(
    "--require-warm", is_flag=True, help="Exit 1 if anything was compiled, tuned or fetched."
)
@options.as_json
def command(
    modules: tuple[str, ...], require_warm: bool, as_json: bool, argv: list[str], **flags: Any
) -> None:
    """Start a command from a recording, and say whether it was warm.

    Serves the JITs' modules, and seeds the other caches. Passes on signals and the exit status.
    With no MODULE, it takes the lock file's modules, if there is one. With --json, the
    command's output goes to stderr.

    \b
    Example:
      kernelpkg run ./recorded --registry ./registry -- vllm serve MODEL
    """
    settings, fault = read_settings(flags)
    flagged = {f"KERNELPKG_{name.upper()}" for name, value in flags.items() if value}
    variables = {k: v for k, v in settings.to_environment().items() if k in flagged}
    users = Command(argv, variables, as_json)
    if fault:
        report = run_unobserved(users, fault, dict.fromkeys(modules, fault.message))
    else:
        adapters = with_declared(ADAPTERS)
        specs, damaged = find_modules(modules, adapters, settings)
        report = run(users, specs, adapters, lambda: _supplier(settings), settings)
        report = report._replace(unused={**damaged, **report.unused})
    is_refused = require_warm and not report.is_warm and not report.ending.failed
    result = {"ok": not (is_refused or report.ending.status), **run_report.to_json(report)}
    is_lost = as_json and not try_to_print_json(result)
    if not as_json:
        run_report.print_report(report)
    if is_refused:
        print_error(run_report.not_warm_error(report, argv, settings))
    exit_like(report.ending, failed=is_refused or is_lost)


def _supplier(settings: Settings) -> "Supplier":
    from kernelpkg.cli.supplying import new_supply  # a start from the cache needs none

    return new_supply(settings)
