"""Messages go to the `kernelpkg` logger. A hit says nothing, so it never imports `logging`."""

_said: set[str] = set()


def info(message: str) -> None:
    import logging

    logging.getLogger("kernelpkg").info("%s", message)


def warn(message: str) -> None:
    import logging

    logging.getLogger("kernelpkg").warning("kernelpkg: %s", message)


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)
