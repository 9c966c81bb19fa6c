"""Telling from a compiler's output what went wrong. No I/O."""

import re
import signal
from typing import Literal, NamedTuple

from kernelpkg.model.identity import Inputs

Kind = Literal["error", "header", "library", "memory", "disk", "crash"]

_ERROR = re.compile(
    r"^(?!\s).*(?:\berror\b(?: #[\w-]+)? *:|\bfatal +:|\bundefined reference\b"
    r"|\bmultiple definition\b|: cannot (?:find|open)\b|: Error:).*",
    re.M,
)
_HEADER = re.compile(
    r"fatal error: (.+): No such file or directory|(?:cannot|could not) open source file \"(.+?)\""
)
_LIBRARY = re.compile(r"cannot find (?:-l:?(?:lib)?)?([^\s:]+)")
_MEMORY = re.compile(
    r"(?i)\bKilled\b|out of memory|cannot allocate memory|memory exhausted|bad_alloc"
    r"|memory allocation failure|failed to map segment|died due to signal 9\b"
)
_DISK = re.compile(r"No space left on device|Disk quota exceeded|File size limit|File too large")
_CRASH = re.compile(r"signal terminated program|died due to signal|terminated with signal")
_IN_SOURCE = re.compile(r"(?:\(\d+\)|:\d+): (?:error\b|fatal error: #error)")


class Failure(NamedTuple):
    """`inputs` is what had been read, where the step that failed is the one that reads."""

    kind: Kind
    summary: str
    missing: str = ""  # the name of a header or a library
    inputs: Inputs | None = None

    @property
    def is_deterministic(self) -> bool:
        """Whether the same inputs would fail again."""
        return self.kind in ("error", "header")


class StepError(Exception):
    """Carries a failure out of a task."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def diagnose(status: int, output: str, disk_is_full: bool = False) -> Failure:
    """`status` is as a shell gives it: 128 plus the number of a signal that ended the program."""
    first = _ERROR.search(output)
    summary = (first[0] if first else output.strip().rpartition("\n")[2])[:1000]
    ending = signal.strsignal(status - 128) if 128 < status < 128 + signal.NSIG else None
    if status == 128 + signal.SIGKILL:
        return Failure("memory", "it was killed, as the system does when memory runs out")
    if header := _HEADER.search(summary):
        return Failure("header", summary, header[1] or header[2])
    if _IN_SOURCE.search(summary) and not disk_is_full:
        return Failure("error", summary)
    # Indented lines quote the source, which may say anything.
    said = "\n".join(line for line in output.splitlines() if not line.startswith(" "))
    if disk_is_full or _DISK.search(said) or status == 128 + signal.SIGXFSZ:
        return Failure("disk", summary)
    if _MEMORY.search(said):
        return Failure("memory", summary)
    if ending or status in (126, 127) or _CRASH.search(said) or not first:
        return Failure("crash", summary or ending or f"exit status {status}")
    if library := _LIBRARY.search(summary):
        return Failure("library", summary, library[1])
    return Failure("error", summary)
