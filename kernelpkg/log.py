"""Messages for the `kernelpkg` logger. A cache hit does not import `logging`, which is slow."""

import sys

from kernelpkg.text import plain, without_credentials

_said: set[str] = set()


def debug(message: str, *values: object) -> None:
    """Log a detail for `--verbose`. A process that has not imported `logging` cannot want it."""
    if "logging" in sys.modules:
        _log(10, message, *values)


def is_interactive() -> bool:
    """Return True if progress may be drawn: stderr is a terminal, and `--quiet` was not given."""
    import logging

    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return is_terminal and logging.getLogger("kernelpkg").isEnabledFor(logging.INFO)


def info(message: str) -> None:
    _log(20, "%s", message)


def warn(message: str) -> None:
    _log(30, "kernelpkg: %s", message)


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def _log(level: int, message: str, *values: object) -> None:
    import logging

    if (logger := logging.getLogger("kernelpkg")).isEnabledFor(level):
        logger.log(level, plain(without_credentials(message % values if values else message)))
