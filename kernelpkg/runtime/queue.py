"""The queue of a background worker: a folder that callers add to, and that needs no lock.

    jobs/QUEUE/ID/           a request that waits or is being served; ID is its hash
    jobs/QUEUE/ID.failed     why that request failed when it was last served
    jobs/QUEUE/N.claim       who worker N is, and its heartbeat; only one caller can create it
    jobs/QUEUE/N.ended       the claim of a worker that takes no more requests
    jobs/QUEUE/N.caller      who started it; failures are kept for as long as that process lives
    jobs/QUEUE/N.path        its `sys.path`
    jobs/QUEUE/N.log         what it printed

The worker with the highest number owns the queue. A caller adds its request and then looks for a
worker, and a worker gives up its claim and then looks for requests. So one of them always sees
the other, and no request is left behind.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kernelpkg.cache import heartbeat
from kernelpkg.cache.scratch import discard, is_a_day_old, write_in
from kernelpkg.errors import FormatError, KernelpkgError, MissError
from kernelpkg.files import list_folder, read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json

ID_LENGTH = 32
_ID = re.compile(f"[0-9a-f]{{{ID_LENGTH}}}")


class Queue(NamedTuple):
    folder: Path

    def requests(self) -> list[str]:
        return list(filter(_ID.fullmatch, list_folder(self.folder)))

    def in_order(self, requests: Iterable[str]) -> list[str]:
        """Return these requests, oldest first, which is how a caller is likely to need them."""

        def added(request: str) -> int:
            try:
                return os.stat(f"{self.folder}/{request}").st_mtime_ns
            except OSError:
                return 0

        return sorted(requests, key=added)

    def finish(self, request: str, error: KernelpkgError | None) -> None:
        """Record a request's outcome, and then take it off the queue."""
        failed = self.folder / f"{request}.failed"
        with suppress(OSError):  # on a full disk, the caller sees a request with no result
            if error is None:
                failed.unlink()
            elif self.folder.is_dir():
                document = {"message": error.message, "hint": error.hint}
                write_in(self.folder.parents[1], failed, codec.encode(document))
        if self.folder.is_dir():  # a cache that was deleted meanwhile is not made again
            discard(self.folder.parents[1], self.folder / request)

    def failure(self, request: str) -> MissError | None:
        """Return why a request failed, or None if it did not or is on the queue."""

        def read(document: Json) -> MissError:
            return MissError(str(document["message"]), str(document["hint"]))

        if request in self.requests():
            return None
        try:
            data = read_bounded(self.folder / f"{request}.failed", limits.MIB)
            return codec.decode(data, "the job's result", read)
        except (OSError, FormatError):
            return None

    def latest_claim(self) -> Path:
        """Return the claim of the newest worker, which may have ended or never have existed."""
        return self.folder / f"{max(map(_number, self._workers_files()), default=0)}.claim"

    def claim_after(self, last: Path) -> Path:
        """Create the next worker's claim. Raise FileExistsError if another caller was first."""
        claim = last.with_stem(str(int(last.stem) + 1))
        heartbeat.sign(claim, flags=os.O_CREAT | os.O_EXCL)
        heartbeat.sign(claim.with_suffix(".caller"))
        self._forget(before=int(last.stem))  # the last log stays, for those who waited for it
        return claim

    def is_owned_by(self, claim: Path) -> bool:
        return self.latest_claim() == claim and claim.exists()

    def close(self, claim: Path) -> bool:
        """Give up `claim`, and remove the queue unless a request on it has failed.

        Return False, and keep the claim, if a request has come.
        """
        ended = claim.with_suffix(".ended")
        with suppress(OSError):
            claim.rename(ended)
            if self.requests():
                ended.rename(claim)
                return False
            if not any(name.endswith(".failed") for name in list_folder(self.folder)):
                self._forget(before=int(claim.stem) + 1)
                self.folder.rmdir()
        return True

    def is_abandoned(self) -> bool:
        """Return True if its worker was killed, or has ended and so has the worker's caller.

        Of another machine's processes, only a day's silence shows that.
        """
        claim = self.latest_claim()
        for process in (claim, claim.with_suffix(".caller")):
            if process.exists():
                return heartbeat.has_ended(process) or is_a_day_old(self.folder.parents[1], process)
        # It never had a worker, or is not a queue: the cache's folder may have other uses.
        names = {*os.listdir(self.folder)} - {*self._workers_files()}
        return all(_ID.fullmatch(name.removesuffix(".failed")) for name in names)

    def _forget(self, before: int) -> None:
        """Remove earlier workers' files. Claims go last, since they keep their numbers taken."""
        for name in sorted(self._workers_files(), key=lambda n: n.endswith((".claim", ".ended"))):
            if _number(name) < before:
                with suppress(OSError):
                    (self.folder / name).unlink()

    def _workers_files(self) -> list[str]:
        suffixes = (".claim", ".ended", ".caller", ".path", ".log")
        names = (name for name in list_folder(self.folder) if name.endswith(suffixes))
        return [name for name in names if name.partition(".")[0].isdecimal()]


def remove_abandoned(layer: Path) -> None:
    """Remove the queues that killed workers and callers left. A caller that waits asks again."""
    for name in filter(_ID.fullmatch, list_folder(layer / "jobs")):
        with suppress(OSError):
            if (queue := Queue(layer / "jobs" / name)).is_abandoned():
                discard(layer, queue.folder)


def _number(name: str) -> int:
    return int(name.partition(".")[0])
