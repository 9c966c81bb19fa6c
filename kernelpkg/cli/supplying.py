"""What the commands that get modules share: a `Supply` that can build, and its report."""

from collections.abc import Sequence

from kernelpkg.cache.entry import Entry
from kernelpkg.cache.layers import Cache
from kernelpkg.cli.output import finish, print_table
from kernelpkg.cli.progress import transfers
from kernelpkg.errors import KernelpkgError
from kernelpkg.model.host import Host
from kernelpkg.settings import Settings
from kernelpkg.sources.local import Sources
from kernelpkg.supply.status import ModuleStatus
from kernelpkg.supply.supply import Supply


def new_supply(settings: Settings, dry_run: bool = False) -> Supply:
    """Return a Supply that shows its downloads and builds on this machine."""

    def build(
        wants: Sequence[tuple[Sources, Host]], retry_failed: bool
    ) -> list[Entry | KernelpkgError]:
        from build_farm.build import build_for_hosts  # a download needs no compiler

        return build_for_hosts(wants, Cache(settings), settings, retry_failed=retry_failed)

    return Supply(settings, build, transfers, dry_run)


def report(statuses: Sequence[ModuleStatus], as_json: bool) -> None:
    rows = [status.to_json() for status in statuses]
    if not as_json:
        columns = ("name", "version", "host", "state", "origin", "target")
        print_table(("module", *columns[1:]), ([row[c] for c in columns] for row in rows))
    errors = [
        KernelpkgError(f"{o.wanted.name} for {o.host.arch}: {o.error.message}", o.error.hint)
        for o in statuses
        if o.error
    ]
    finish({"modules": rows}, as_json, errors)
