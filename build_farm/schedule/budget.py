"""Share one budget of CPUs and memory among all the background builds that use a cache.

Each task writes a numbered ticket file, and runs once it fits beside the tasks with earlier
tickets, by its own build's limits. A ticket is a heartbeat file, so that of a dead or stopped
process does not count.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from build_farm.schedule.resources import Resources
from kernelpkg.cache import heartbeat
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import is_gone, process_id
from kernelpkg.files import list_folder, writing_to

_POLL = 0.05


@contextmanager
def reserve_budget(cache: Cache, budget: Resources, memory: int, stop: Event) -> Iterator[None]:
    machine = process_id().partition("-")[0]  # several machines may share the cache
    with writing_to(cache.writable):
        folder = cache.folder("locks", f"budget-{machine}")
        ticket = folder / f"{time.monotonic_ns():020}_{process_id()}_{memory}"
        heartbeat.sign(ticket)
    try:
        with heartbeat.beating(ticket, cache.patience):
            while not _fits(ticket, budget, cache.patience) and not stop.wait(_POLL):
                pass
            yield
    finally:
        with suppress(OSError):
            ticket.unlink()


def _fits(ticket: Path, budget: Resources, patience: float) -> bool:
    ahead = []
    for name in list_folder(ticket.parent):
        with suppress(ValueError, OSError):
            _, process, memory = name.split("_")
            if is_gone(process):
                ticket.with_name(name).unlink()
            elif name < ticket.name and heartbeat.is_alive(ticket.with_name(name), patience):
                ahead.append(int(memory))
    needed = sum(ahead) + int(ticket.name.rpartition("_")[2])
    return not ahead or (len(ahead) < budget.cpus and needed <= budget.memory)
