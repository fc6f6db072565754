"""The channel between the driver and the ranks: calls go down, and replies come up.

`ray.train.report` is not used for this, because it may block for seconds.
"""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from ray_rlhf.cluster.services import Services
from ray_rlhf.core import notices
from ray_rlhf.core.errors import RunError

_forwarding = threading.Lock()


class RankCall(NamedTuple):
    number: int
    method: Callable[..., Any]  # takes the rank, and then the arguments
    arguments: tuple[Any, ...]
    trial: int = 0  # as in `Assignment`


class RankReply(NamedTuple):
    """One value that a call returned or yielded."""

    number: int
    value: Any


class CallEnded(NamedTuple):
    number: int
    error: RunError | None = None  # one after which the ranks can take more calls


class Channel:
    def __init__(self) -> None:
        self.events: queue.Queue[Any] = queue.Queue()
        self.calls: defaultdict[int, queue.Queue[Any]] = defaultdict(queue.Queue)
        self.lock = threading.Lock()

    def send(self, *events: Any) -> None:
        """From a worker: a reply, a notice's text, or a `RunError` that ends the workers."""
        for event in events:
            self.events.put(event)

    def wait_until_received(self) -> None:
        self.events.join()

    def receive(self, seconds: float) -> list[Any]:
        """For the driver: all the waiting events, or none if none comes in time."""
        events: list[Any] = []
        with suppress(queue.Empty):
            while True:
                events.append(self.events.get(timeout=0 if events else seconds))
                self.events.task_done()
        return events

    def post(self, call: Any, ranks: int) -> None:
        """Give every rank a call, or None to end it."""
        with self.lock:
            for rank in range(ranks):
                self.calls[rank].put(call)

    def next_call(self, rank: int) -> Any:
        with self.lock:
            own = self.calls[rank]
        return own.get()


def forward_notices(services: Services) -> None:
    """A worker does this during a call too, or the user would hear of an outage only after it."""
    with _forwarding:
        if texts := notices.take():
            services.call(Channel.send, *texts)
