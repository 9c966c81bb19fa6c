"""The caller's side of a background job: queue a request, and see that it has a worker."""

import errno
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache import heartbeat
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import scratch
from kernelpkg.errors import HostError, MissError
from kernelpkg.files import make_folder, writing_to
from kernelpkg.model import codec
from kernelpkg.model.host import Host
from kernelpkg.runtime.queue import ID_LENGTH, Queue
from kernelpkg.runtime.request import encode_request, write_request
from kernelpkg.runtime.spawn import Context, reap, spawn
from kernelpkg.settings import Settings
from kernelpkg.sources.find import Wanted

_RACES = 20
_LOG_TAIL = 500


class Job(NamedTuple):
    """A request's folder, and the claim of the worker that is to serve it."""

    request: Path
    claim: Path

    @property
    def log(self) -> Path:
        return self.claim.with_suffix(".log")

    def is_running(self, patience: float) -> bool:
        reap()
        return os.path.exists(self.request) and heartbeat.is_alive(self.claim, patience)

    def failure(self) -> MissError | None:
        return Queue(self.request.parent).failure(self.request.name)

    def last_words(self) -> str:
        """Return the last line of the worker's log, which says why it could not start."""
        with suppress(OSError), self.log.open("rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - _LOG_TAIL))
            return file.read().decode(errors="replace").strip().rpartition("\n")[2]
        return ""


def start_or_join(cache: Cache, settings: Settings, wanted: Wanted, host: Host) -> Job:
    """Queue a request for this module unless there is one, and start a worker. Never wait."""
    context, encoded = Context.of_caller(settings), encode_request(wanted, host)
    queue = Queue(cache.writable / "jobs" / context.digest[:ID_LENGTH])
    request = queue.folder / codec.sha256(encoded)[:ID_LENGTH]
    with writing_to(cache.writable):
        for _ in range(_RACES):
            if not request.exists():
                with scratch(cache) as draft:
                    write_request(draft, encoded, wanted)
                    if not _add(draft, request):
                        continue
            # Another caller may claim first, and a worker that ends removes the empty queue.
            with suppress(FileExistsError, FileNotFoundError):
                return Job(request, _worker(queue, context, cache.patience))
    hint = f"run `{wanted.command('prewarm')}`"
    raise MissError(f"cannot start a background job in {queue.folder}", hint)


def _add(draft: Path, request: Path) -> bool:
    """Move a request onto its queue. Return False if the queue was removed meanwhile."""
    try:
        make_folder(request.parent)
        draft.rename(request)
    except (FileExistsError, FileNotFoundError):
        return False
    except OSError as error:
        # Another caller may have been first, and the worker may even have served that by now.
        if error.errno != errno.ENOTEMPTY and not request.exists():
            raise
    return True


def _worker(queue: Queue, context: Context, patience: float) -> Path:
    """Return the claim of the queue's worker, which is started if there is no live one."""
    if heartbeat.is_alive(claim := queue.latest_claim(), patience):
        return claim
    claim = queue.claim_after(claim)
    try:
        spawn(context, claim)
    except OSError as error:
        with suppress(OSError):
            claim.rename(claim.with_suffix(".ended"))  # so that no other caller waits for it
        if error.filename == context.python and claim.parent.exists():
            message = f"cannot start {context.python} for a background job: {error.strerror}"
            raise HostError(message, "run `kernelpkg prewarm` before this program starts") from None
        raise
    return claim
