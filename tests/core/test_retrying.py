import asyncio
import random
from types import SimpleNamespace

import pytest

from ray_rlhf.core import notices, retrying
from ray_rlhf.core.retrying import Outage, Service, raise_if_passing

NOON = "Wed, 21 Oct 2026 12:00:{:02} GMT"


@pytest.fixture
def clock(monkeypatch):
    """Only a pause moves it."""
    pauses = []
    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    monkeypatch.setattr(Service, "_sleep", lambda self, seconds: pauses.append(seconds))
    return pauses


def failing(*errors):
    waiting = list(errors)

    def attempt():
        if waiting:
            raise waiting.pop(0)
        return "done"

    return attempt


def asked_wait(status, headers, body=""):
    """None for a reply that is not to be retried."""
    try:
        return raise_if_passing(status, headers, body)
    except Outage as outage:
        return outage.wait


@pytest.mark.parametrize(
    ("status", "headers", "body", "wait"),
    [
        (503, {}, "", 0),
        (429, {"retry-after": "7"}, '{"error": {"code": "rate_limit_exceeded"}}', 7),
        (429, {"retry-after": "2", "retry-after-ms": "1500"}, "", 1.5),
        (503, {"retry-after": NOON.format(42), "date": NOON.format(2)}, "", 40),
        (503, {"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, "", 0),
        (400, {"x-should-retry": "true"}, "", 0),
        (500, {"x-should-retry": "false"}, "", None),
        (200, {"x-should-retry": "true"}, "", None),
        (429, {}, '{"error": {"type": "insufficient_quota"}}', None),
        (429, {}, '{"error": {"code": "project_spend_limit_exceeded"}}', None),
        (401, {}, "", None),
        (501, {}, "", None),
    ],
)
def test_a_reply_says_whether_and_when_to_retry(status, headers, body, wait):
    assert asked_wait(status, headers, body) == wait


def test_any_retry_after_gives_a_finite_pause():
    rng, words = random.Random(0), [*NOON.format(1).split(), "nan", "inf", "-1", "9" * 30, ":", ","]
    for _ in range(3000):
        texts = [" ".join(rng.choices(words, k=rng.randint(0, 7))) for _ in range(2)]
        assert 0 <= asked_wait(503, {"retry-after": texts[0], "date": texts[1]}) < float("inf")


def test_pauses_grow_and_are_never_shorter_than_asked(clock):
    outages = [Outage("status 503")] * 7 + [Outage("status 429", wait=60)]
    assert Service("It").call(failing(*outages)) == "done"
    assert clock == pytest.approx([0.25, 0.5, 1, 2, 4, 8, 8, 60], abs=0.25)
    assert notices.take() == [f"It failed (status {n}); retrying" for n in (503, 429)]


def test_it_gives_up_for_lack_of_progress_and_then_at_once(clock):
    service, outages = Service("It", seconds=100), [Outage("down", wait=40)] * 9
    with pytest.raises(Outage, match="down"):
        service.call(failing(*outages))
    with pytest.raises(Outage):
        service.call(failing(*outages))
    assert clock == [40, 40]

    def beside_calls_that_succeed(attempt=failing(*outages)):  # noqa: B008
        service.call(failing())
        return attempt()

    assert service.call(beside_calls_that_succeed) == "done" and len(clock) == 11


@pytest.mark.parametrize(
    ("error", "retries", "message"),
    [
        (KeyError("lasting"), None, "lasting"),
        (Outage("down"), 0, "down"),
        (Outage("silent", lasted=300), None, "silent"),
        (Outage("status 429", wait=86400), None, "asks for a pause of 86400 s"),
    ],
)
def test_what_is_not_retried(clock, error, retries, message):
    with pytest.raises(type(error), match=message):
        Service("It", retries=retries).call(failing(error))
    assert not clock


def test_a_coroutine_is_retried_too(monkeypatch):
    monkeypatch.setattr(retrying, "_BACKOFF", lambda state: 0)
    attempt = failing(Outage("down"), Outage("down"))
    assert asyncio.run(Service("It").call_async(lambda: asyncio.to_thread(attempt))) == "done"
