"""Choose a bundle. Errors, `status` and `explain` all print the trace that this returns."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from kernelpkg.model.host import UNKNOWN, Host, Target, version_tuple, why_not


class Candidate(NamedTuple):
    """A bundle that might be chosen. `where` is its folder in a cache, or its registry."""

    digest: str
    kind: str
    target: Target
    requires: Mapping[str, str]
    where: str
    version: str = ""  # its number, where the newest version of an APP is sought


class Verdict(NamedTuple):
    """A candidate, and why it was rejected. `reason` is None for the one that was taken."""

    candidate: Candidate
    reason: str | None

    def __str__(self) -> str:
        digest, _, target, _, _, version = self.candidate
        which = f"version {version}" if version else digest[:12]
        return f"{target} ({which}): {self.reason or 'taken'}"


class Resolution(NamedTuple):
    """The chosen candidate, and a verdict on each, with the nearest matches first."""

    chosen: Candidate | None
    trace: tuple[Verdict, ...]


def resolve(
    host: Host,
    candidates: Iterable[Candidate],
    objection: Callable[[Candidate], str | None] = lambda _candidate: None,
    locked: Collection[str] | None = None,
) -> Resolution:
    """Choose the best candidate that runs on `host` and for which `objection` returns None.

    `objection` is slow, so it is called best first until one passes. Ties go to the earlier one.
    """
    runnable: list[Candidate] = []
    ruled_out: list[Verdict] = []
    for candidate in candidates:
        reason = why_not(candidate.kind, candidate.target, candidate.requires, host)
        if reason is None and locked is not None and candidate.digest not in locked:
            reason = "is not in the lock file"
        if reason is None:
            runnable.append(candidate)
        else:
            ruled_out.append(Verdict(candidate, reason))

    if len(runnable) > 1 and host.fact("glibc") is UNKNOWN:
        runnable.sort(key=_demands)
    chosen = None
    trace = []
    for candidate in sorted(runnable, key=lambda c: rank(c.target)):
        reason = _preference(chosen) if chosen else objection(candidate)
        trace.append(Verdict(candidate, reason))
        if reason is None:
            chosen = candidate
    ruled_out.sort(key=lambda verdict: _is_for_another_gpu(verdict.candidate, host))
    return Resolution(chosen, (*trace, *ruled_out))


def _is_for_another_gpu(candidate: Candidate, host: Host) -> bool:
    return candidate.target.arch is not None and not candidate.target.arch.runs_on(host.arch)


def _demands(candidate: Candidate) -> tuple[object, ...]:
    """Return a sort key that puts first the bundle that the most machines can load."""
    needs = candidate.requires
    versions = (version_tuple(needs.get(name, "")) for name in ("glibc", "glibcxx"))
    return len(needs.get("cpu-flags", "").split()), *versions


def _preference(chosen: Candidate) -> str:
    return (
        f"version {chosen.version} is newer" if chosen.version else f"{chosen.target} is preferred"
    )


def rank(target: Target) -> tuple[int, ...]:
    """Return a sort key, best first: the most specific arch, and then the newest CUDA."""
    major, minor = target.cuda or (0, 0)
    return *(target.arch.preference if target.arch else (1, 0)), -major, -minor
