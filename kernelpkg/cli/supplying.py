"""What the commands that get modules share: a `Supplier`, and the report of what it did."""

from collections.abc import Sequence

from kernelpkg.cache.layers import Cache
from kernelpkg.cli.output import finish, print_table
from kernelpkg.cli.progress import transfers
from kernelpkg.errors import KernelpkgError
from kernelpkg.settings import Settings
from kernelpkg.supply.status import ModuleStatus
from kernelpkg.supply.supplier import Built, Supplier, Wants


def new_supply(settings: Settings, dry_run: bool = False) -> Supplier:
    """Return a Supplier that shows its downloads and builds on this machine."""

    def build(wants: Wants, retry_failed: bool) -> Built:
        from build_farm.build import build_for_hosts  # a download needs no compiler

        return build_for_hosts(wants, Cache(settings), settings, retry_failed=retry_failed)

    return Supplier(settings, build, transfers, dry_run)


def report(statuses: Sequence[ModuleStatus], as_json: bool) -> None:
    rows = [status.to_json() for status in statuses]
    columns = ("name", "version", "host", "state", "origin", "target")
    print_table(("module", *columns[1:]), ([row[c] for c in columns] for row in rows))
    failed: dict[tuple[str, str], list[str]] = {}  # all that fail alike share one error
    for status in statuses:
        if error := status.error:
            subject = f"{status.wanted.name} for {status.host.arch}"
            failed.setdefault((error.message, error.hint), []).append(subject)
    errors = (KernelpkgError(f"{', '.join(w)}: {why}", hint) for (why, hint), w in failed.items())
    finish({"modules": rows}, as_json, errors)
