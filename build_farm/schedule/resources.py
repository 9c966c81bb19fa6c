"""Find the CPUs and the memory that this process may use, under cgroups v1 or v2."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Resources(NamedTuple):
    cpus: int
    memory: int


def available(top: Path = Path("/")) -> Resources:
    """Return the usable CPUs and the free memory. The page cache counts as free."""
    cpus = len(os.sched_getaffinity(0))
    memory = 1024 * (_number(top / "proc/meminfo", "MemAvailable:") or 1 << 40)
    for group in _cgroups(top):
        quota = _number(group / "cpu.max") or _number(group / "cpu.cfs_quota_us")
        period = _number(group / "cpu.max", r"\d+") or _number(group / "cpu.cfs_period_us")
        if quota and period:
            cpus = min(cpus, math.ceil(quota / period))
        if limit := _number(group / "memory.max") or _number(group / "memory.limit_in_bytes"):
            used = _number(group / "memory.stat", "(?:anon|total_rss)") or 0
            memory = min(memory, max(limit - used, 0))
    return Resources(cpus, memory)


def _cgroups(top: Path) -> Iterator[Path]:
    """Yield this process's cgroups and all their parents, since each may set a limit."""
    for controllers, path in re.findall(
        r"^\d+:([^:]*):/(.*)", _text(top / "proc/self/cgroup"), re.M
    ):
        mount = top / "sys/fs/cgroup" / controllers
        yield from (mount / folder for folder in (Path(path), *Path(path).parents))


def _number(path: Path, after: str = "") -> int | None:
    """Return the number that follows `after` at the start of a line. None for `max` or -1."""
    match = re.search(rf"^{after}{' +' if after else ''}(\d+)", _text(path), re.M)
    return int(match[1]) if match else None


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
