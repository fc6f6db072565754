"""Posting JSON to a reward's server, and outlasting its outages."""

import json
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import requests
from requests.adapters import HTTPAdapter

from ray_rlhf import notices
from ray_rlhf.config.rewards import HttpReward, JudgeReward
from ray_rlhf.errors import RewardError, first_line

Post = Callable[[dict[str, Any]], requests.Response]
Outcome = requests.Response | Exception
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0
_MARGIN_SECONDS = 0.5  # give up just before the reward's `timeout`, to say what the failure was


class JsonClient:
    """Retries until the reward's `timeout`. Its errors name the reward, and never the URL."""

    def __init__(
        self,
        who: str,
        url: str,
        settings: HttpReward | JudgeReward,
        key: str | None = None,
        connections: int = 1,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self.who, self.url, self.key, self.timeout = who, url, key, settings.timeout
        self.retries = math.inf if settings.retries is None else settings.retries
        self.slowest = 0.0  # of the server's answers so far, in seconds
        self.session = requests.Session()
        self.session.headers.update({"Content-Type": "application/json", **(headers or {})})
        if key:
            self.session.headers["Authorization"] = f"Bearer {key}"
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=connections))

    @contextmanager
    def posting(self) -> Iterator[Post]:
        """The block's posts share one `timeout`, and none is retried after the block."""
        over = threading.Event()
        try:
            yield partial(self._post, time.monotonic() + self.timeout - _MARGIN_SECONDS, over)
        finally:
            over.set()

    def check(self, reply: requests.Response) -> None:
        if not reply.ok:
            text = reply.text.replace(self.key, "(hidden)") if self.key else reply.text
            raise RewardError(f"{self.who} got status {reply.status_code}: {text[:200]}")

    def _post(
        self, deadline: float, over: threading.Event, body: dict[str, Any]
    ) -> requests.Response:
        """A silent request is repeated but stays open, since its server may only be slow."""
        text, outcomes = json.dumps(body, default=str), SimpleQueue[Outcome]()
        patience = max(self.timeout / 10, 2 * self.slowest) if self.slowest else self.timeout / 3
        retries, pause = self.retries, _FIRST_PAUSE
        while True:
            threading.Thread(target=self._send, args=[text, outcomes], daemon=True).start()
            try:
                repeats = retries and time.monotonic() + patience < deadline
                outcome = outcomes.get(timeout=patience if repeats else None)
            except Empty:
                outcome, patience = TimeoutError("no answer"), 2 * patience
            if not _is_outage(outcome):
                break
            wait = max(pause, _retry_after(outcome))
            if not retries or time.monotonic() + wait > deadline:
                break
            notices.post(f"The server of {self.who} failed ({_cause(outcome)}); retrying")
            if over.wait(wait):
                break
            retries, pause = retries - 1, min(2 * pause, _LONGEST_PAUSE)
        if isinstance(outcome, Exception):
            raise RewardError(f"{self.who} cannot reach its server: {_cause(outcome)}")
        return outcome

    def _send(self, text: str, outcomes: SimpleQueue[Outcome]) -> None:
        began = time.monotonic()
        try:
            # The reward's own deadline comes first. This one ends the threads that it abandons.
            reply = self.session.post(self.url, text, timeout=self.timeout + 5)
        except Exception as error:
            outcomes.put(error)
        else:
            if reply.ok:
                self.slowest = max(self.slowest, time.monotonic() - began)
            outcomes.put(reply)


def _is_outage(outcome: Outcome) -> bool:
    if isinstance(outcome, Exception):
        return not isinstance(outcome, ValueError)  # such as a malformed URL or header
    return outcome.status_code in (408, 429) or outcome.status_code >= 500


def _retry_after(outcome: Outcome) -> int:
    asked = "" if isinstance(outcome, Exception) else outcome.headers.get("Retry-After", "")
    return int(asked) if asked.isdecimal() else 0


def _cause(outcome: Outcome) -> str:
    """The innermost error, since the outer ones quote the URL or a header."""
    if not isinstance(outcome, Exception):
        return f"status {outcome.status_code}"
    error: BaseException = outcome
    while error.__context__:
        error = error.__context__
    return first_line(error) if _is_outage(outcome) else type(outcome).__name__
