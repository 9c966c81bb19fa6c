from pathlib import Path

import click

from kernelpkg import log
from kernelpkg.adapters.tools import TOOLS
from kernelpkg.capture.recording import captured, write_module
from kernelpkg.capture.session import Session
from kernelpkg.cli import child, options
from kernelpkg.cli.output import print_error, print_json
from kernelpkg.errors import InputError, KernelpkgError
from kernelpkg.files import writing_to
from kernelpkg.host.probe import find_hosts
from kernelpkg.model.host import Host
from kernelpkg.model.manifest import FILE_NAME
from kernelpkg.model.names import check_name, check_version
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings, load_settings


@click.command("record", cls=child.Wrapper)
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
    """Write a manifest for everything that a command compiles.

    That is FlashInfer's modules, and what Triton, DeepGEMM, CuTe DSL and the autotuners put in
    their caches. A server may be stopped with Ctrl-C or SIGTERM once it is warm.

    \b
    Example:
      kernelpkg record -o ./recorded -- python warm_up.py
    """
    settings = load_settings()
    check_name(prefix)
    version = version and check_version(version)
    with writing_to(out):
        out.mkdir(parents=True, exist_ok=True)
    with child.work_folder(settings) as work:
        session = Session(settings, work, respect_users=False)
        session.watch()
        variables = session.environment | journal.environment(work, record=True)
        ending = child.run(argv, variables, as_json)
        if ending.status and not ending.was_stopped and any(out.glob(f"*/{FILE_NAME}")):
            manifests: list[Path] = []
            errors: list[KernelpkgError] = []
            log.warn(f"the command failed, so the recording in {out} is left as it was")
        else:
            manifests = list(journal.write_manifests(work, out).values())
            errors = _write_caches(session, settings, out, prefix, version, manifests)
            errors += _gaps(journal.read(work))
            if ending.status and not ending.was_stopped:
                log.warn("the command failed, so the recording may be incomplete")
            elif not manifests and not errors:
                log.warn("the command compiled nothing that kernelpkg can record")
    _report(manifests, errors, ending.status, as_json)
    raise click.exceptions.Exit(ending.status or int(bool(errors)))


def _write_caches(
    session: Session,
    settings: Settings,
    out: Path,
    prefix: str,
    version: str | None,
    manifests: list[Path],
) -> list[KernelpkgError]:
    errors = []
    for tool in TOOLS:
        try:
            if files := captured(session.folders(tool)):
                manifests.append(write_module(tool, files, _host(settings), out, prefix, version))
        except KernelpkgError as error:
            errors.append(KernelpkgError(f"cannot record {tool.name}: {error.message}", error.hint))
    return errors


def _host(settings: Settings) -> Host:
    hosts = find_hosts(settings)
    if len(hosts) > 1:
        raise InputError(
            "this host has several kinds of GPU, and a cache does not say which it is for",
            "show the command one kind, with CUDA_VISIBLE_DEVICES",
        )
    return hosts[0]


def _gaps(events: list[journal.Event]) -> list[KernelpkgError]:
    return [
        KernelpkgError(
            f"{event.name} is not covered: {event.reason}",
            "FlashInfer will compile it wherever it runs; the other manifests are good",
        )
        for event in events
        if event.outcome == "not covered"
    ]


def _report(
    manifests: list[Path], errors: list[KernelpkgError], status: int, as_json: bool
) -> None:
    if as_json:
        print_json(
            {
                "ok": not (status or errors),
                "status": status,
                "manifests": list(map(str, manifests)),
                "errors": [error.message for error in errors],
            }
        )
    for manifest in manifests:
        log.info(f"recorded {manifest}")
    for error in errors:
        print_error(error)
