from collections.abc import Sequence
from typing import Any

import click

from kernelpkg import log
from kernelpkg.adapters.tools import tool_for
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.capture.session import Session
from kernelpkg.cli import child, options
from kernelpkg.cli.run_report import report
from kernelpkg.cli.supplying import new_supply
from kernelpkg.errors import HostError, InputError, KernelpkgError, MissError
from kernelpkg.model.host import Target, why_not
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings, load_settings
from kernelpkg.sources.find import read_pins
from kernelpkg.supply.status import ModuleStatus, wants_of


@click.command("run", cls=child.Wrapper)
@options.modules
@options.host_and_sources
@click.option("--shipped-tuning", is_flag=True, help="Use tuning results from other GPUs.")
@click.option("--require-warm", is_flag=True, help="Exit 1 if anything was compiled or tuned.")
@options.as_json
def command(
    modules: tuple[str, ...], require_warm: bool, as_json: bool, argv: list[str], **flags: Any
) -> None:
    """Run a command with FlashInfer served and other compilers' caches seeded.

    Passes on signals and the exit status, and then reports what was served and what was still
    compiled. With no MODULE, it seeds the lock file's caches, if there is one. With --json, the
    command's output goes to stderr.

    \b
    Example:
      kernelpkg run ./recorded --require-warm -- python warm_up.py
    """
    settings = load_settings(**flags)
    outcomes = _obtain(modules, settings)
    with child.work_folder(settings) as work:
        session = Session(settings, work)
        session.restore_tuning()
        unused = _seed(session, outcomes, settings)
        flagged = {f"KERNELPKG_{name.upper()}" for name, value in flags.items() if value}
        variables = {k: v for k, v in settings.to_environment().items() if k in flagged}
        session.watch()
        variables |= session.environment | journal.environment(work)
        status = child.run(argv, variables, as_json).status
        session.keep_tuning()
        events = journal.read(work)
        passed = report(session.usage(), events, unused, status, require_warm, as_json)
    raise click.exceptions.Exit(status or int(not passed))


def _obtain(modules: Sequence[str], settings: Settings) -> list[ModuleStatus]:
    """A cache is no use once its command has started, so this waits for downloads.

    It waits for a compiler only under ON_MISS=wait; otherwise the command starts that job itself.
    """
    if not modules and not settings.lock:
        return []
    try:
        wants = wants_of(modules, settings)
    except HostError as error:
        if settings.on_miss == "error":
            raise
        log.warn(f"starting cold: {error}")
        return []
    supply = new_supply(settings)
    if settings.on_miss == "error":
        found = [_from_cache(want, settings) for want in wants]
    else:
        found = supply.download(wants)
    found = [_without_mismatch(outcome) for outcome in found]
    now = [o for o in found if settings.on_miss == "wait" or _is_recording(o)]
    return supply.build(now) + [outcome for outcome in found if outcome not in now]


def _from_cache(want: ModuleStatus, settings: Settings) -> ModuleStatus:
    found = look_up(Cache(settings), want.wanted, want.host, read_pins(settings.lock))
    if found.entry:
        return want.having(found.entry, "cache")
    return want._replace(error=MissError(found.reason, "run `kernelpkg prewarm` first"))


def _is_recording(outcome: ModuleStatus) -> bool:
    """Building one is only a copy."""
    sources = outcome.wanted.sources
    return sources is not None and sources.manifest.kind == "files"


def _without_mismatch(outcome: ModuleStatus) -> ModuleStatus:
    """A recording for another host is not worth building. Say so in its own terms."""
    if outcome.entry or outcome.wanted.sources is None or not _is_recording(outcome):
        return outcome
    reason = why_not("files", Target(), outcome.wanted.sources.manifest.requires, outcome.host)
    mismatch = reason and InputError(reason, "record it again on a host like this one")
    return outcome._replace(error=mismatch) if mismatch else outcome


def _seed(session: Session, outcomes: Sequence[ModuleStatus], settings: Settings) -> dict[str, str]:
    """Returns why each module that is not used is not."""
    faults: dict[str, KernelpkgError] = {}
    declined: dict[str, str] = {}
    met = {outcome.wanted.name for outcome in outcomes if outcome.entry}
    for outcome in outcomes:
        name, entry = outcome.wanted.name, outcome.entry
        tool = tool_for(name, entry.bundle.files if entry else ())
        if tool and tool.is_tuning and not settings.shipped_tuning:
            declined[name] = "shipped tuning results are used only with --shipped-tuning"
        elif entry is None:
            if outcome.error and not (tool and name in met):  # a recording for another arch
                faults[name] = outcome.error
        elif tool and entry.bundle.kind == "files":
            try:
                session.seed(tool, entry)
            except HostError as error:
                faults[name] = error
    if faults and settings.on_miss == "error":
        raise MissError(
            "; ".join(f"{name}: {error.message}" for name, error in faults.items()),
            f"{next(iter(faults.values())).hint}, or unset KERNELPKG_ON_MISS",
        )
    for name, fault in faults.items():
        log.warn(f"starting without {name}: {fault.message}")
    for name, reason in declined.items():
        log.info(f"starting without {name}: {reason}")
    return declined | {name: error.message for name, error in faults.items()}
