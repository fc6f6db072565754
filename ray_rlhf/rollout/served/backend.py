"""Takes calls from any thread, and samples them all in the thread that calls `step`."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from ray_rlhf.core.errors import first_line
from ray_rlhf.rollout.served.batch import ServedBatch, ServedRow
from ray_rlhf.rollout.served.model import ServedCall, ServedModel
from ray_rlhf.serving.calls import ApiError, Completion, Deliver, ModelCall, wrong_key

MOST_CALLS = 1024  # that wait or run
# A signal that comes just before a wait, or to another thread, is handled only when the wait ends.
_IDLE_SECONDS = 0.2


@dataclass(eq=False)
class _Ticket:
    call: ModelCall
    deliver: Deliver
    served: ServedCall | None = None
    cancelled: bool = False
    closed: bool = False


class ServedBackend:
    """A `Backend`. It is made before the weights load, and calls wait until `load` and `step`."""

    batch: ServedBatch

    def __init__(self, names: list[str], key: str | None = None) -> None:
        self.names, self.key = names, key
        self.served: dict[str, ServedModel] = {}
        self._inbox: SimpleQueue[_Ticket] = SimpleQueue()  # new ones, and cancelled ones again
        self._places = threading.BoundedSemaphore(MOST_CALLS)
        self._tickets: dict[ServedRow, _Ticket] = {}

    def load(self, served: dict[str, ServedModel], batch: ServedBatch) -> None:
        self.served, self.batch = served, batch

    def models(self, key: str | None) -> list[str]:
        if self.key and not secrets.compare_digest(_bytes(key or ""), _bytes(self.key)):
            raise wrong_key()
        return self.names

    def submit(self, key: str | None, call: ModelCall, deliver: Deliver) -> Callable[[], None]:
        if call.model not in self.models(key):
            message = f"The model {call.model!r:.100} does not exist; /v1/models lists the names."
            raise ApiError(message, 404, "model_not_found", "model")
        if not self._places.acquire(blocking=False):
            message = f"The server has {MOST_CALLS} calls under way; try again later."
            raise ApiError(message, 429, "rate_limit_exceeded")
        self._inbox.put(ticket := _Ticket(call, deliver))
        return partial(self._cancel, ticket)

    def step(self) -> None:
        """Take in what has come, and decode up to the next host sync. If idle, wait a moment."""
        with suppress(Empty):
            if not self._tickets:
                self._take(self._inbox.get(timeout=_IDLE_SECONDS))
            for _ in range(MOST_CALLS):  # even a flood of refused calls leaves time to decode
                self._take(self._inbox.get_nowait())
        for row in self.batch.step():
            with self._answering(ticket := self._tickets[row]):
                if row.failure:
                    raise ApiError(f"Sampling failed: {row.failure}", 500)
                assert ticket.served
                self._close(ticket, ticket.served.completion())
        for ticket in [ticket for ticket in self._tickets.values() if ticket.call.stream]:
            with self._answering(ticket):
                if ticket.served and (delta := ticket.served.delta()):
                    ticket.deliver(delta)

    def _cancel(self, ticket: _Ticket) -> None:
        """It takes no lock, so a signal's handler may call it."""
        ticket.cancelled = True
        self._inbox.put(ticket)

    def _take(self, ticket: _Ticket) -> None:
        if ticket.cancelled:
            self._close(ticket)
            return
        with self._answering(ticket):
            ticket.served = ServedCall(self.served[ticket.call.model], ticket.call)
            self._tickets[ticket.served.row] = ticket
            self.batch.add(ticket.served.row)

    def _close(self, ticket: _Ticket, event: Completion | ApiError | None = None) -> None:
        if ticket.closed:
            return
        if ticket.served:
            self.batch.remove(ticket.served.row)
            del self._tickets[ticket.served.row]
        ticket.closed, ticket.served = True, None
        self._places.release()
        if event:
            ticket.deliver(event)

    @contextmanager
    def _answering(self, ticket: _Ticket) -> Iterator[None]:
        """An error in the block ends this call, and no other."""
        try:
            yield
        except ApiError as error:
            self._close(ticket, error.with_traceback(None))
        except Exception as error:  # a user's chat template fails in many ways
            cause = f"{type(error).__name__}: {first_line(error)}"
            self._close(ticket, ApiError(f"The call failed: {cause}", 500))


def _bytes(key: str) -> bytes:
    return key.encode(errors="backslashreplace")
