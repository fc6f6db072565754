"""The channel between the workers and the driver: events go up, and commands come down.

`ray.train.report` is not used for this, because it may block for seconds.
"""

import queue
from typing import Any

from ray_rlhf.records import Command


class CommandRequest:
    """The learner asks what to do next. The driver has by then seen all its earlier events."""


class RunEnded:
    """The training loop has returned, and the workers are free for another run."""


class Channel:
    def __init__(self) -> None:
        self.events: queue.Queue[Any] = queue.Queue()
        self.commands: queue.Queue[Command] = queue.Queue()

    def send(self, event: Any) -> None:
        """From a worker: one of the loop's events, a line for the user, or a `RunError`."""
        self.events.put(event)

    def receive(self, seconds: float) -> Any:
        """For the driver: the next event, or None if there is none in time."""
        try:
            return self.events.get(timeout=seconds)
        except queue.Empty:
            return None

    def request_command(self) -> Command:
        self.send(CommandRequest())
        return self.commands.get()

    def send_command(self, command: Command) -> None:
        self.commands.put(command)
