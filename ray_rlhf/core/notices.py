"""Messages for the user from deep inside a worker, such as that a fast path was given up.

Whoever hosts the worker takes them after each piece of work, and passes them to the driver.
"""

import logging
import threading

logger = logging.getLogger(__name__)

_waiting: list[str] = []
_taking = threading.Lock()


def post(text: str) -> None:
    if text not in _waiting:
        logger.warning(text)
        _waiting.append(text)


def take() -> list[str]:
    with _taking:
        return [_waiting.pop(0) for _ in range(len(_waiting))]
