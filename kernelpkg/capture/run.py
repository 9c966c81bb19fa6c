"""`kernelpkg run`: start a command from recorded caches, and say whether it was warm."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Protocol

from kernelpkg import log
from kernelpkg.capture import child
from kernelpkg.capture.adapter import CacheAdapter, adapter_for
from kernelpkg.capture.modules import Modules
from kernelpkg.capture.on_disk import OnDisk
from kernelpkg.capture.preparation import Preparation
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.room import Room
from kernelpkg.capture.session import open_session
from kernelpkg.capture.start import Start
from kernelpkg.capture.supervise import supervise
from kernelpkg.capture.verdict import Report
from kernelpkg.errors import HostError, KernelpkgError
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec

if TYPE_CHECKING:
    from kernelpkg.supply.supplier import Supplier


class Follower(Protocol):
    """Whatever acts on a start before its command ends."""

    keeps_recording: bool  # it will call `Start.record`

    def follow(self, start: Start, ended: threading.Event) -> None:
        """Runs on a thread of its own, from when the caches are seeded."""

    def finish(self, start: Start, report: Report) -> None:
        """Runs when the command has ended, while its caches are still there."""


def run(
    command: child.Command,
    specs: Sequence[Spec | OnDisk],
    adapters: Sequence[CacheAdapter],
    new_supplier: Callable[[], "Supplier"],
    settings: Settings,
    follower: Follower,
) -> Report:
    """Get the modules, seed the caches among them, run the command and judge its start."""
    room = Room()
    modules = Modules(settings, new_supplier, room)
    may_overlap = settings.on_miss == "background" and not settings.offline
    gates = _gates(command.argv, specs, adapters) if may_overlap else []
    with ExitStack() as cleanup:
        try:
            keep = follower.keeps_recording
            opened = open_session(adapters, settings, False, room, gates, keep)
            session = cleanup.enter_context(opened)
            watcher = ProcessWatcher(session.work, find_secrets=keep)
        except Exception as raised:
            cleanup.close()
            error = raised if isinstance(raised, KernelpkgError) else HostError(str(raised))
            preparation = Preparation(specs, adapters, error, modules, settings)
            preparation.carry_out()
            hooked = command.with_variables(journal.hook_variables())  # a hit needs no journal
            return run_unobserved(hooked, error, preparation.unused)
        preparation = Preparation(specs, adapters, session, modules, settings)
        start, ended = Start(command, session, watcher, preparation, settings), threading.Event()
        session.list_modules(preparation.names, unready=preparation.names)

        def prepare(has_started: bool) -> None:
            preparation.carry_out(has_started)
            session.list_modules(preparation.names, unready=preparation.unused)
            session.watch()

        def meanwhile() -> None:
            if gates:
                prepare(has_started=True)
            with suppress(RuntimeError):  # at the limit of processes
                threading.Thread(target=follower.follow, args=(start, ended), daemon=True).start()

        if not gates:
            prepare(has_started=False)
        ending = supervise(command, session, watcher, meanwhile)
        ended.set()
        try:
            report = start.report(ending)
            session.keep_tuning()
            follower.finish(start, report)
            return report
        except Exception as error:  # whatever it is, the command's status must get through
            return _blind_report(ending, error, preparation.unused)


def run_unobserved(
    command: child.Command, cause: KernelpkgError, unused: Mapping[str, str]
) -> Report:
    """Run the command with no cache seeded or watched, because of `cause`."""
    log.warn(f"starting cold: {cause}")
    return _blind_report(child.run(command), cause, unused)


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
