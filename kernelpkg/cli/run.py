from typing import Any

import click

from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.capture.declared import with_declared
from kernelpkg.capture.run import run
from kernelpkg.capture.supervise import Command
from kernelpkg.cli import options, run_report
from kernelpkg.cli.output import print_error, print_json
from kernelpkg.cli.supplying import new_supply
from kernelpkg.cli.wrapper import Wrapper
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import find_all, read_pins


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

    Serves FlashInfer's and tvm-ffi's modules, and seeds the other caches. Passes on signals and the
    exit status. With no MODULE, it takes the lock file's modules, if there is one. With --json,
    the command's output goes to stderr.

    \b
    Example:
      kernelpkg run ./recorded --registry ./registry -- vllm serve MODEL
    """
    settings = load_settings(**flags)
    adapters = with_declared(ADAPTERS)
    specs = find_all(modules, read_pins(settings.lock)) if modules or settings.lock else []
    flagged = {f"KERNELPKG_{name.upper()}" for name, value in flags.items() if value}
    variables = {k: v for k, v in settings.to_environment().items() if k in flagged}
    report = run(Command(argv, variables, as_json), specs, adapters, new_supply(settings), settings)
    is_refused = require_warm and not report.is_warm and not report.ending.failed
    if as_json:
        print_json({"ok": not (is_refused or report.ending.status), **run_report.to_json(report)})
    else:
        run_report.print_report(report)
    if is_refused:
        print_error(run_report.not_warm_error(report, argv, settings))
    raise click.exceptions.Exit(report.ending.status or int(is_refused))
