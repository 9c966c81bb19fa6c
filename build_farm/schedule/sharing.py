"""Decide whether a build's last jobs should share the CPUs, or wait for one each. No I/O.

Ten equal jobs that share eight CPUs take at best 1.25 times as long as one, and in turn twice as
long. But sharing slows every job, so it loses if one is much longer than the rest.
"""

import heapq
from collections.abc import Sequence


def is_sharing_faster(seconds: Sequence[float], cpus: int) -> bool:
    """Return True if jobs of these lengths end sooner all at once than in this order."""
    return _all_at_once(seconds, cpus) < time_in_turn(seconds, cpus)


def time_in_turn(seconds: Sequence[float], cpus: int) -> float:
    """Return when the last job ends, if each in this order takes the first CPU that is free."""
    ends = [0.0] * cpus
    for length in seconds:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


def _all_at_once(seconds: Sequence[float], cpus: int) -> float:
    """Return when the longest job ends. Each job beyond the CPUs slows it while they overlap."""
    ordered = sorted(seconds, reverse=True)
    return ordered[0] + sum(ordered[cpus:]) / cpus
