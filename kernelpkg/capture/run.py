"""`kernelpkg run`: start a command from recorded caches, and say whether it was warm."""

from collections.abc import Sequence

from kernelpkg import log
from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.lookup import look_up
from kernelpkg.capture import keys
from kernelpkg.capture.adapter import CacheAdapter, adapter_for
from kernelpkg.capture.evidence import gather
from kernelpkg.capture.processes import ProcessWatcher
from kernelpkg.capture.session import Session, open_session
from kernelpkg.capture.supervise import Command, supervise
from kernelpkg.capture.verdict import UNSEEN, Report, judge
from kernelpkg.errors import HostError, InputError, KernelpkgError, MissError
from kernelpkg.model.host import Target, why_not
from kernelpkg.runtime import journal
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Spec, read_pins
from kernelpkg.supply.status import ModuleStatus, on_each_host
from kernelpkg.supply.supplier import Supplier

TUNING_DECLINED = "shipped tuning results are used only with --shipped-tuning"

_NOT_A_CACHE = (
    "its name is not that of a cache, as in NAME/triton, so only kernelpkg.get() can use it"
)


def run(
    command: Command,
    specs: Sequence[Spec],
    adapters: Sequence[CacheAdapter],
    supply: Supplier,
    settings: Settings,
) -> Report:
    """Get the modules, seed the caches among them, run the command and judge its start."""
    with open_session(adapters, settings, recording=False) as session:
        modules = _Modules(specs, session, supply, settings)
        may_overlap = settings.on_miss == "background" and not settings.offline
        gates = _gates(command.argv, specs, adapters) if may_overlap else []
        if not gates:
            modules.prepare()
        watcher = ProcessWatcher(session.work, find_secrets=False)
        meanwhile = (lambda: modules.prepare(has_started=True)) if gates else None
        ending = supervise(command, session, watcher, gates, meanwhile)
        session.keep_tuning()
        evidence = gather(session, watcher.sightings)
        caches, work = judge(session.folders, evidence, modules.recorded_keys)
        unseen = [UNSEEN, *(f"the work of {reason}" for reason in evidence.unhooked)]
        unseen += (f"what was in {folder}, which is gone" for folder in session.vanished())
        return Report(ending, caches, journal.read(session.work), work, modules.unused, unseen)


def _gates(
    argv: Sequence[str], specs: Sequence[Spec], adapters: Sequence[CacheAdapter]
) -> list[str]:
    """Return the modules at which the command can wait, if it starts before it is seeded.

    An engine imports for many seconds before it reads a cache, which hides the download.
    """
    named = [adapter_for(spec.name, (), adapters) for spec in specs]
    return [module for adapter in adapters for module in adapter.gates(argv, adapter in named)]


class _Modules:
    """The modules that `run` was given, and what became of them."""

    def __init__(
        self, specs: Sequence[Spec], session: Session, supply: Supplier, settings: Settings
    ) -> None:
        self.unused = {spec.name: "the command ended before it was ready" for spec in specs}
        self.recorded_keys: dict[str, list[keys.Key]] = {}
        self._specs = specs
        self._session = session
        self._supply = supply
        self._settings = settings

    def prepare(self, has_started: bool = False) -> None:
        """Get each module and seed each cache.

        Before the command has started, this raises for bad input, and for a miss under
        ON_MISS=error. Any other trouble makes a cold start.
        """
        is_strict = self._settings.on_miss == "error"
        try:
            self._session.restore_tuning()
            self._session.link_own_files()
            self._seed_all(self._obtain(), is_strict)
        except KernelpkgError as error:
            if is_strict or not (has_started or isinstance(error, HostError)):
                raise
            log.warn(f"starting cold: {error}")
            self.unused = dict.fromkeys(self.unused, error.message)
        self._session.watch()

    def _obtain(self) -> list[ModuleStatus]:
        """Wait for downloads. Wait for a compiler only under ON_MISS=wait."""
        settings = self._settings
        if not self._specs:
            return []
        wants = on_each_host(self._specs, settings)
        if settings.on_miss == "error":
            found = [_from_cache(want, settings) for want in wants]
        else:
            found = self._supply.download(wants)
        found = list(map(_with_mismatch, found))
        now = [s for s in found if settings.on_miss == "wait" or _has_local_files(s)]
        return self._supply.build(now) + [status for status in found if status not in now]

    def _seed_all(self, statuses: Sequence[ModuleStatus], is_strict: bool) -> None:
        faults: dict[str, KernelpkgError] = {}
        declined: dict[str, str] = {}
        met = {status.wanted.name for status in statuses if status.entry}
        for status in statuses:
            name, entry = status.wanted.name, status.entry
            adapter = adapter_for(name, entry.bundle.files if entry else (), self._session.adapters)
            if adapter and adapter.is_tuning and not self._settings.shipped_tuning:
                declined[name] = TUNING_DECLINED
            elif entry is None:
                if status.error and not (adapter and name in met):  # recorded for another arch
                    faults[name] = status.error
            elif entry.bundle.kind == "files":
                try:
                    if reason := self._seed(adapter, entry) if adapter else _NOT_A_CACHE:
                        declined[name] = reason
                except HostError as error:
                    faults[name] = error
        if faults and is_strict:
            raise MissError(
                "; ".join(f"{name}: {error.message}" for name, error in faults.items()),
                f"{next(iter(faults.values())).hint}, or unset KERNELPKG_ON_MISS",
            )
        for name, fault in faults.items():
            log.warn(f"starting without {name}: {fault.message}")
        self.unused = declined | {name: error.message for name, error in faults.items()}

    def _seed(self, adapter: CacheAdapter, entry: Entry) -> str | None:
        """Seed one module's files. Return a reason if it has none to seed."""
        paths = entry.bundle.files_in(entry.parts).keys() - {keys.FILE_NAME}
        members = adapter.members(sorted(paths))
        self._session.seed(adapter, {name: entry.path / path for name, path in members.items()})
        recorded = keys.read(entry.path / keys.FILE_NAME)
        self.recorded_keys.setdefault(adapter.name, []).extend(recorded)
        return None if members else f"none of its files is one that {adapter.name} keeps"


def _from_cache(want: ModuleStatus, settings: Settings) -> ModuleStatus:
    found = look_up(Cache(settings), want.wanted, want.host, read_pins(settings.lock))
    if found.entry:
        return want.having(found.entry, "cache")
    return want._replace(error=MissError(found.reason, f"run `{want.wanted.command('prewarm')}`"))


def _has_local_files(status: ModuleStatus) -> bool:
    """Return True if this is a `files` module with local sources, whose build is only a copy."""
    sources = status.wanted.sources
    return sources is not None and sources.manifest.kind == "files"


def _with_mismatch(status: ModuleStatus) -> ModuleStatus:
    """Give a local recording for another host that reason as its error, so it is not built."""
    if status.entry or status.wanted.sources is None or not _has_local_files(status):
        return status
    reason = why_not("files", Target(), status.wanted.sources.manifest.requires, status.host)
    mismatch = reason and InputError(reason, "record it again on a host like this one")
    return status._replace(error=mismatch) if mismatch else status
