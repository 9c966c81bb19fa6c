from pathlib import Path

import click

from kernelpkg import log
from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.capture.child import Command, exit_like
from kernelpkg.capture.declared import with_declared
from kernelpkg.capture.record import Output, record
from kernelpkg.cli import options
from kernelpkg.cli.output import print_error
from kernelpkg.cli.wrapper import Wrapper, try_to_print_json
from kernelpkg.model.names import check_name, check_version
from kernelpkg.settings import load_settings


@click.command("record", cls=Wrapper)
@click.option(
    "-o",
    "--output",
    "out",
    required=True,
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to write the manifests.",
)
@click.option(
    "--name",
    "prefix",
    default="caches",
    metavar="NAME",
    help="Name the caches NAME/triton and so on.  [default: caches]",
)
@click.option("--version", metavar="LABEL", help="Their label.  [default: a hash of each]")
@options.as_json
def command(out: Path, prefix: str, version: str | None, as_json: bool, argv: list[str]) -> None:
    """Record everything that a command compiles, tunes and fetches.

    That is FlashInfer's modules and cubins, tvm-ffi's libraries, and the caches of vLLM,
    torch.compile, Triton, DeepGEMM and the autotuners.

    Stop a server with Ctrl-C or SIGTERM once it has answered a few requests.

    \b
    Example:
      kernelpkg record -o ./recorded -- vllm serve MODEL
    """
    settings = load_settings()
    adapters = with_declared(ADAPTERS)
    output = Output(out, check_name(prefix), version and check_version(version))
    ending, manifests, errors = record(Command(argv, {}, as_json), output, adapters, settings)
    result = {
        "ok": not (ending.status or errors),
        "status": ending.status,
        "manifests": list(map(str, manifests)),
        "errors": [error.message for error in errors],
    }
    is_lost = as_json and not try_to_print_json(result)
    for manifest in manifests:
        log.info(f"recorded {manifest}")
    for error in errors:
        print_error(error)
    exit_like(ending, failed=bool(errors) or is_lost)
