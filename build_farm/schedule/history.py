"""Remember how much time and memory each unit took when it was last compiled."""

import re
from contextlib import suppress
from typing import NamedTuple

from build_farm.compile.task_dir import Usage
from kernelpkg.cache.layers import Cache
from kernelpkg.cache.scratch import write_in
from kernelpkg.errors import FormatError
from kernelpkg.files import read_bounded
from kernelpkg.model import codec, limits
from kernelpkg.model.codec import Json, expect
from kernelpkg.model.limits import MIB

FILE_NAME = "times.json"

_HEADROOM = 1.15
# To guess the cost of a new unit from the size of its preprocessed text. Because of templates,
# the cost grows faster than the text.
_SECONDS_PER_MIB_SQUARED = 0.5
_MEMORY_PER_MIB = 400 * MIB
_LEAST_MEMORY, _MOST_MEMORY = 256 * MIB, 4096 * MIB


class Cost(NamedTuple):
    seconds: float
    memory: int


class History:
    """Costs are filed by module and source name, so they survive edits and new versions."""

    def __init__(self, cache: Cache) -> None:
        self._path = cache.writable / FILE_NAME
        self._known = self._read()
        self._new: dict[str, dict[str, Cost]] = {}
        # A generator writes the same few files for hundreds of modules, so the name is a clue.
        self._by_file_name = {_file_name(unit): costs for unit, costs in self._known.items()}

    def estimate(self, unit: str, target: str, size: int) -> Cost:
        """Return the last cost for this target, or else the highest for another, or a guess."""
        if costs := self._known.get(unit):
            seconds, memory = costs.get(target) or max(costs.values())
            return Cost(seconds, int(memory * _HEADROOM))
        memory = min(max(size // MIB * _MEMORY_PER_MIB, _LEAST_MEMORY), _MOST_MEMORY)
        if costs := self._by_file_name.get(_file_name(unit)):
            similar = max(costs.values())
            return Cost(similar.seconds, max(memory, similar.memory))
        return Cost(0.2 + _SECONDS_PER_MIB_SQUARED * (size / MIB) ** 2, memory)

    def add(self, unit: str, target: str, usage: Usage) -> None:
        cost = Cost(round(usage.cpu_seconds, 2), usage.memory)
        self._new.setdefault(unit, {})[target] = cost

    def save(self) -> None:
        """Write the new costs, merged with those that other builds have saved meanwhile."""
        if self._new:
            units = self._read()
            for unit, costs in self._new.items():
                units[unit] = units.get(unit, {}) | costs
            with suppress(OSError):
                write_in(self._path.parent, self._path, codec.encode({"units": units}))
            self._new.clear()

    def _read(self) -> dict[str, dict[str, Cost]]:
        def read(document: Json) -> dict[str, dict[str, Cost]]:
            return {
                unit: {target: _cost(*pair) for target, pair in codec.expect_table(c, list).items()}
                for unit, c in codec.expect_table(document["units"], dict).items()
            }

        try:
            return codec.decode(read_bounded(self._path, limits.INDEX_BYTES), FILE_NAME, read)
        except (OSError, FormatError, TypeError):
            return {}


def _file_name(unit: str) -> str:
    return re.split("[ /]", unit)[-1]


def _cost(seconds: float, memory: int) -> Cost:
    return Cost(float(seconds), expect(memory, int))
