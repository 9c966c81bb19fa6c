"""`kernelpkg run`: start a command from recorded caches, and say whether it was warm."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

from kernelpkg import log
from kernelpkg.capture import child
from kernelpkg.capture.adapter import CacheAdapter, adapter_for
from kernelpkg.capture.evidence import gather
from kernelpkg.capture.modules import Modules
from kernelpkg.capture.on_disk import OnDisk
from kernelpkg.capture.preparation import Preparation
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.room import Room
from kernelpkg.capture.session import Session, open_session
from kernelpkg.capture.supervise import supervise
from kernelpkg.capture.verdict import UNSEEN, Report, judge
from kernelpkg.errors import HostError, KernelpkgError
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec

if TYPE_CHECKING:
    from kernelpkg.supply.supplier import Supplier


def run(
    command: child.Command,
    specs: Sequence[Spec | OnDisk],
    adapters: Sequence[CacheAdapter],
    new_supplier: Callable[[], "Supplier"],
    settings: Settings,
) -> Report:
    """Get the modules, seed the caches among them, run the command and judge its start."""
    room = Room()
    modules = Modules(settings, new_supplier, room)
    may_overlap = settings.on_miss == "background" and not settings.offline
    gates = _gates(command.argv, specs, adapters) if may_overlap else []
    with ExitStack() as cleanup:
        try:
            session = cleanup.enter_context(open_session(adapters, settings, False, room, gates))
            watcher = ProcessWatcher(session.work, find_secrets=False)
        except Exception as raised:
            cleanup.close()
            error = raised if isinstance(raised, KernelpkgError) else HostError(str(raised))
            preparation = Preparation(specs, adapters, error, modules, settings)
            preparation.carry_out()
            hooked = command.with_variables(journal.hook_variables())  # a hit needs no journal
            return run_unobserved(hooked, error, preparation.unused)
        preparation = Preparation(specs, adapters, session, modules, settings)
        names = [spec.name for spec in specs]
        session.list_modules(names, unready=names)

        def prepare(has_started: bool) -> None:
            preparation.carry_out(has_started)
            session.list_modules(names, unready=preparation.unused)
            session.watch()

        if not gates:
            prepare(has_started=False)
        meanwhile = (lambda: prepare(has_started=True)) if gates else lambda: None
        ending = supervise(command, session, watcher, meanwhile)
        try:
            return _report(ending, session, watcher, preparation)
        except Exception as error:  # whatever it is, the command's status must get through
            return _blind_report(ending, error, preparation.unused)


def run_unobserved(
    command: child.Command, cause: KernelpkgError, unused: Mapping[str, str]
) -> Report:
    """Run the command with no cache seeded or watched, because of `cause`."""
    log.warn(f"starting cold: {cause}")
    return _blind_report(child.run(command), cause, unused)


def _report(
    ending: child.Ending, session: Session, watcher: ProcessWatcher, preparation: Preparation
) -> Report:
    session.keep_tuning()
    session.require_journal()
    evidence = gather(session, watcher.sightings)
    caches, work = judge(session.folders, evidence, preparation.recorded_keys)
    unseen = [UNSEEN, *(f"the work of {reason}" for reason in evidence.unhooked)]
    unseen += (f"what was in {folder}, which is gone" for folder in session.vanished())
    modules = journal.read(session.work)
    return Report(ending, caches, modules, work, preparation.unused, unseen, evidence.turned_off)


def _blind_report(ending: child.Ending, cause: Exception, unused: Mapping[str, str]) -> Report:
    unseen = f"anything, because {getattr(cause, 'message', cause)}"
    return Report(ending, [], [], [], unused, [unseen], {}, was_observed=False)


def _gates(
    argv: Sequence[str], specs: Sequence[Spec | OnDisk], adapters: Sequence[CacheAdapter]
) -> list[str]:
    """Return the modules at which the command can wait, if it starts before it is seeded.

    An engine imports for many seconds before it reads a cache, which hides the download.
    """
    named = [adapter_for(spec.name, (), adapters) for spec in specs]
    return [module for adapter in adapters for module in adapter.gates(argv, adapter in named)]
