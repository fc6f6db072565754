"""Posting JSON to a reward's server, and outlasting its outages."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from ray_rlhf.config.rewards import ServedReward
from ray_rlhf.core.errors import RewardError
from ray_rlhf.core.http_client import HttpClient, HttpReply, Unusable
from ray_rlhf.core.retrying import Outage, Service, raise_if_passing

Post = Callable[[dict[str, Any]], HttpReply]


class RewardClient:
    """Its errors name the reward, and never the URL.

    `examine` may raise `Outage` for a reply whose status does not show that the server failed.
    """

    def __init__(
        self,
        settings: ServedReward,
        url: str,
        headers: Mapping[str, str],
        connections: int = 1,
        examine: Callable[[HttpReply], None] = lambda reply: None,
    ) -> None:
        self.settings, self.url, self.examine = settings, url, examine
        self.who = f"the reward '{settings.id}'"
        self.http = HttpClient(headers, connections)
        self.slowest = 0.0  # of the server's answers so far, in seconds

    @contextmanager
    def posting(self) -> Iterator[Post]:
        """The block's posts fail once none has had an answer for `timeout`, or the block ends."""
        service = Service(f"The server of {self.who}", self.settings.timeout, self.settings.retries)
        ended = Future[HttpReply]()
        try:
            yield partial(self._post, service, ended)
        finally:
            service.abandon()
            ended.set_exception(Unusable("the request was abandoned"))

    def check(self, reply: HttpReply) -> None:
        if not reply.ok:
            raise RewardError(f"{self.who} got status {reply.status}: {self.quoted(reply)}")

    def quoted(self, reply: HttpReply) -> str:
        """The start of a reply. The key is hidden first, since the cut could leave half of it."""
        key = getattr(self.settings, "api_key", None)
        return (reply.text.replace(key, "(hidden)") if key else reply.text)[:300]

    def _post(self, service: Service, ended: Future[HttpReply], body: dict[str, Any]) -> HttpReply:
        """A silent request is repeated but stays open, since its server may only be slow."""
        text, timeout, began = json.dumps(body, default=str), service.seconds, time.monotonic()
        patience = max(timeout / 10, 2 * self.slowest) if self.slowest else timeout / 3
        numbers, sent_at = count(), {ended: began}
        reply: HttpReply | None = None

        def attempt() -> HttpReply:
            nonlocal patience, reply
            if not any(request.done() for request in sent_at):
                sent_at[self.http.start(self.url, text, timeout + 5)] = time.monotonic()
            is_last = next(numbers) >= service.retries
            seconds = service.seconds_left if is_last else min(patience, service.seconds_left)
            done = wait(sent_at, seconds, FIRST_COMPLETED).done
            try:
                if not done:
                    patience *= 2
                    raise Outage("no answer")
                took = time.monotonic() - sent_at.pop(request := done.pop())
                reply = request.result()
                raise_if_passing(reply.status, reply.headers, reply.text)
                self.examine(reply)
            except Outage as outage:
                outage.lasted = time.monotonic() - began
                raise
            self.slowest = max(self.slowest, took)
            return reply

        try:
            return service.call(attempt)
        except Unusable as error:
            raise RewardError(f"{self.who} cannot use its server, as {error}") from None
        except Outage as outage:
            limit = f"`timeout` of {timeout:g} s"
            if self.settings.retries is not None:
                limit += f" and `retries` of {service.retries}"
            said = f". Its last reply was: {self.quoted(reply)}" if reply and reply.text else ""
            raise RewardError(
                f"the server of {self.who} failed ({outage}), and did not recover within the "
                f"reward's {limit}{said}"
            ) from None
