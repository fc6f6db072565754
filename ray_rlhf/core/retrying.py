"""The one retry policy, for judges, HTTP rewards, MCP servers, vLLM and remote storage.

A client raises `Outage` for a failure that may pass. Any other error is never retried.
"""

import math
import re
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

import tenacity

from ray_rlhf.core import notices

T = TypeVar("T")

PATIENCE = 300.0  # seconds without progress, for a service that has no setting for it
_BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25)
_PASSING = {408, 409, 429, *range(500, 600)} - {501, 505}
# OpenAI sends status 429 also for a spent budget, and for a request above a whole minute's limit.
_LASTING_429 = re.compile(
    r"insufficient_quota|credit_balance_exhausted|(spend|usage)_limit_(exceeded|reached)"
    r"|Request too large"
)
answers = 0  # how many calls have succeeded in this process, which a heartbeat takes as progress


class Outage(Exception):
    """A failure that may pass. Its text is the cause, which is shown and so must hold no secret.

    `wait` is the pause that the service asked for, and `lasted` how long it had been silent.
    """

    def __init__(self, cause: str, wait: float = 0.0, lasted: float = 0.0) -> None:
        super().__init__(cause)
        self.wait, self.lasted = wait, lasted


def raise_if_passing(status: int, headers: Mapping[str, str], body: str = "") -> None:
    """Raise `Outage` if this HTTP reply invites a retry. `headers` is looked up in lower case."""
    by_status = status in _PASSING and not (status == 429 and _LASTING_429.search(body))
    advice = headers.get("x-should-retry")
    if status >= 400 and advice != "false" and (by_status or advice == "true"):
        raise Outage(f"status {status}", _asked_wait(headers))


class Service:
    """Repeats a call after each `Outage`, until none has succeeded for `seconds`.

    Threads and tasks may share one, and then any call's success gives the others more time. On
    giving up it raises the last `Outage`. `name` starts a sentence, as in "The MCP server".
    """

    def __init__(
        self,
        name: str,
        seconds: float = PATIENCE,
        retries: int | None = None,
        say: Callable[[str], None] = notices.post,
    ) -> None:
        self.name, self.seconds, self.say = name, seconds, say
        self._told: set[str] = set()  # the causes of this outage
        self.retries = math.inf if retries is None else retries  # of one call
        self._answered_at, self._down_since = -math.inf, math.inf
        self._abandoned = threading.Event()

    @property
    def seconds_left(self) -> float:
        """Until it gives up, unless a call succeeds."""
        return self.seconds - max(time.monotonic() - self._down_since, 0)

    def call(self, attempt: Callable[[], T]) -> T:
        return tenacity.Retrying(sleep=self._sleep, **self._policy())(attempt)

    async def call_async(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async def awaited() -> T:  # tenacity would not await a lambda's result
            return await attempt()

        return await tenacity.AsyncRetrying(**self._policy())(awaited)

    def abandon(self) -> None:
        """From now on no call is repeated, and those that are pausing in `call` fail at once."""
        self._abandoned.set()

    def _policy(self) -> dict[str, Any]:
        return {
            "retry": self._is_outage,
            "wait": lambda state: max(_BACKOFF(state), _outage(state).wait),
            "stop": self._gives_up,
            "before_sleep": self._tell,
            "reraise": True,
        }

    def _is_outage(self, state: tenacity.RetryCallState) -> bool:
        """Also keeps the clock, since it sees how every attempt ends."""
        global answers
        assert state.outcome
        error, now = state.outcome.exception(), time.monotonic()
        if isinstance(error, Outage):
            self._down_since = min(self._down_since, max(now - error.lasted, self._answered_at))
        elif error is None:
            self._answered_at, self._down_since, answers = now, math.inf, answers + 1
            self._told.clear()
        return isinstance(error, Outage)

    def _gives_up(self, state: tenacity.RetryCallState) -> bool:
        if self._abandoned.is_set() or state.attempt_number > self.retries:
            return True
        if (outage := _outage(state)).wait > self.seconds:
            outage.args = (f"{outage}; it asks for a pause of {outage.wait:.0f} s",)
        return state.upcoming_sleep > self.seconds_left

    def _tell(self, state: tenacity.RetryCallState) -> None:
        if (cause := str(_outage(state))) not in self._told:
            self._told.add(cause)
            self.say(f"{self.name} failed ({cause}); retrying")

    def _sleep(self, seconds: float) -> None:
        if self._abandoned.wait(seconds):
            raise Outage("the call was abandoned")


def _outage(state: tenacity.RetryCallState) -> Outage:
    error = state.outcome and state.outcome.exception()
    assert isinstance(error, Outage)
    return error


def _asked_wait(headers: Mapping[str, str]) -> float:
    """In seconds. OpenAI and Azure give milliseconds too, and `Retry-After` may be a date."""
    for name, unit in (("retry-after-ms", 1e-3), ("x-ms-retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (wait := float(headers.get(name, "")) * unit) < math.inf:
                return wait
    with suppress(ValueError, OverflowError):
        if until := parsedate_tz(headers.get("retry-after", "")):
            now = parsedate_tz(headers.get("date", ""))  # the server's clock may differ from ours
            return max(mktime_tz(until) - (mktime_tz(now) if now else time.time()), 0)
    return 0.0
