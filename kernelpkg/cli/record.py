import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kernelpkg import log
from kernelpkg.adapters.caches import ADAPTERS
from kernelpkg.capture.child import Command, exit_like
from kernelpkg.capture.declared import with_declared
from kernelpkg.capture.record import Output, Recording, record
from kernelpkg.cli import options
from kernelpkg.cli.options import Many
from kernelpkg.cli.output import print_error
from kernelpkg.cli.wrapper import Wrapper, try_to_print_json
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.names import check_name, check_version
from kernelpkg.settings import load_settings
from kernelpkg.sources.find import check_app_name

if TYPE_CHECKING:
    from kernelpkg.fleet.publish import AppPublisher


@click.command("record", cls=Wrapper)
@click.option(
    "-o",
    "--output",
    "out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where to write the manifests.",
)
@click.option(
    "--name",
    "prefix",
    metavar="APP",
    help="Name the APP, and its caches APP/triton and so on.  [default: caches]",
)
@click.option("--version", metavar="LABEL", help="Their label.  [default: a hash of each]")
@click.option("--publish", metavar="REGISTRY", help="Publish it as the APP's next version.")
@options.key
@options.as_json
def command(
    out: Path | None,
    prefix: str | None,
    version: str | None,
    publish: str | None,
    keys: Many,
    as_json: bool,
    argv: list[str],
) -> None:
    """Record everything that a command compiles, tunes and fetches.

    That is the modules of kernelpkg.get(), FlashInfer, SGLang, tvm-ffi and torch, and the caches
    of vLLM, torch.compile, Triton, DeepGEMM and the autotuners.

    Stop a server with Ctrl-C or SIGTERM once it has answered a few requests.

    \b
    Example:
      kernelpkg record --name chat --publish ./registry -- vllm serve MODEL
      kernelpkg record -o ./recorded -- vllm serve MODEL
    """
    _check_options(out, prefix, version, publish, keys)
    settings = load_settings()
    adapters = with_declared(ADAPTERS)
    name = check_name("caches" if prefix is None else prefix)
    publisher = None
    if publish:
        from kernelpkg.fleet.publish import AppPublisher  # a recording alone needs no registry

        publisher = AppPublisher(
            check_app_name(name), publish, keys, adapters, settings, is_whole=True
        )
    folder = out or Path(tempfile.mkdtemp(prefix="kernelpkg-recording-"))
    output = Output(folder, name, version and check_version(version))
    recording = record(Command(argv, {}, as_json), output, adapters, settings)
    ending, _, manifests, _, errors = recording
    published = _publish(publisher, recording, folder) if publisher else None
    if not out and (published or not manifests or ending.failed):
        shutil.rmtree(folder, ignore_errors=True)
        manifests = []
    result = {
        "ok": not (ending.status or errors),
        "status": ending.status,
        "manifests": list(map(str, manifests)),
        "errors": [error.message for error in errors],
    } | ({"version": published} if publish else {})
    is_lost = as_json and not try_to_print_json(result)
    for manifest in manifests:
        log.info(f"recorded {manifest}")
    if published:
        log.info(f"published {name}=={published}")
    for error in errors:
        print_error(error)
    exit_like(ending, failed=bool(errors) or is_lost)


def _check_options(
    out: Path | None, name: str | None, version: str | None, publish: str | None, keys: Many
) -> None:
    if not (out or publish):
        raise click.UsageError("Missing option '-o' / '--output', or --name with --publish.")
    if publish and not name:
        raise click.UsageError("--publish needs --name")
    if publish and version:
        raise click.UsageError("--version cannot go with --publish, which numbers the versions")
    if keys and not publish:
        raise click.UsageError("--key needs --publish")


def _publish(publisher: "AppPublisher", recording: Recording, folder: Path) -> str | None:
    """Return the version that the recording is published as, or add the cause to its errors."""
    if recording.ending.failed or not recording.manifests:
        why = "failed" if recording.ending.failed else "compiled nothing that can be recorded"
        recording.errors.append(KernelpkgError(f"nothing is published: the command {why}"))
        return None
    try:
        return publisher.publish(recording).version
    except (KernelpkgError, OSError) as error:
        message = f"cannot publish the recording: {getattr(error, 'message', error)}"
        hint = f"it is kept in {folder}, which `kernelpkg build` and `kernelpkg run` take"
        recording.errors.append(KernelpkgError(message, hint))
        return None
