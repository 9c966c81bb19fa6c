"""Compare and swap a tag, in a registry where the last write simply wins.

Writers that have read the same value first agree on its successor, and only then move the tag. They
agree in numbered rounds. At most one writer wins a round (by Lamport's splitter), and writes the
round's proposal. That is final if the next round has not begun by then. The winner of a later round
takes over the latest proposal, so it can never replace a final one.

No lock is held, and waiting only saves rounds. If a writer stops, the next finishes its work.
"""

import itertools
import random
import time
from typing import Protocol

from kernelpkg.model.codec import sha256
from kernelpkg.registry.store import TransientError

_TRIES = 60
_ROUND_READS = 40  # a round takes about as long as this many reads
_LONGEST_WAIT = 60  # seconds
_LOOKS = 4  # at the tag during a wait, and one more for each second


class Board(Protocol):
    """What the writers share. A read sees every write that has been answered."""

    def get(self, tag: str) -> bytes | None: ...

    def set(self, tag: str, value: bytes) -> None: ...

    def mark(self, name: str) -> None:
        """Set a flag that is never cleared."""

    def is_marked(self, name: str) -> bool: ...


def swap(board: Board, tag: str, old: bytes | None, new: bytes) -> bool:
    """Move `tag` from `old` to `new`, a value that nobody else uses. Return False if it lost."""
    if board.get(tag) != old:
        return False
    successor = value = _Succession(board, tag, old, new).agree(new)
    while value and board.get(tag) == old:
        board.set(tag, value)
        # That write may have come late, and undone a successor that others had agreed on.
        old, following = value, _Succession(board, tag, value, new)
        value = following.agree(None) if following.has_begun(0) else None
    return new == (successor or board.get(tag))


class _Succession:
    """The agreement on what follows `old`. `own` identifies this writer."""

    def __init__(self, board: Board, tag: str, old: bytes | None, own: bytes) -> None:
        self._board, self._tag, self._old, self._own = board, tag, old, own
        self._name = f"{tag}.{sha256(old or b'')[:16]}"

    def agree(self, proposal: bytes | None) -> bytes | None:
        """Return the successor, or None if the tag has moved on or nothing was proposed."""
        round_ = 0
        for _ in range(_TRIES):
            if self.has_begun(round_):
                round_ = next(n for n in itertools.count(round_ + 1) if not self.has_begun(n))
                if self._moves_soon(round_):
                    return None
            elif self._win(round_):
                earlier = (self._board.get(f"{self._name}.{n}") for n in reversed(range(round_)))
                if (value := next(filter(None, earlier), proposal)) is None:
                    return None
                self._board.set(f"{self._name}.{round_}", value)
                if not self.has_begun(round_ + 1):
                    return value
        raise TransientError("too many publishers are writing at once", "try again")

    def has_begun(self, round_: int) -> bool:
        return self._board.is_marked(f"{self._name}.{round_}")

    def _win(self, round_: int) -> bool:
        """Begin a round, if it has not begun. Return True to at most one writer."""
        turn = f"{self._tag}.turn"
        self._board.set(turn, self._own)
        if self.has_begun(round_):
            return False
        self._board.mark(f"{self._name}.{round_}")
        return self._board.get(turn) == self._own

    def _moves_soon(self, rounds: int) -> bool:
        """Give another writer time for its round. Return True if the tag has moved by then.

        The time doubles with the `rounds` that have failed, so writers stop cutting each other off.
        """
        started = time.monotonic()
        if self._board.get(self._tag) != self._old:
            return True
        wait = (time.monotonic() - started) * _ROUND_READS * 2 ** min(rounds, 20)
        wait = min(wait, _LONGEST_WAIT) * random.uniform(0.25, 1)
        for _ in range(looks := _LOOKS + int(wait)):
            time.sleep(wait / looks)
            if self._board.get(self._tag) != self._old:
                return True
        return False
