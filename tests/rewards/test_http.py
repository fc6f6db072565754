import gzip
import threading
from itertools import repeat
from math import nan

import pytest

from ray_rlhf import RewardError
from ray_rlhf.config.rewards import HttpReward
from ray_rlhf.core import notices
from ray_rlhf.rewards.client import RewardClient
from ray_rlhf.rewards.scorer import Scorer
from tests import kit, services
from tests.cluster.rig import free_port

ANSWER = 200, '{"rewards": [0.5, null]}'
SILENCE, HANGING_UP = object(), None
ENDLESS = repeat(b" " * 2**20)

pytestmark = pytest.mark.usefixtures("short_pauses")


@pytest.fixture
def server():
    """It gives its `replies` in turn."""

    def answer(asked):
        running.asked = asked
        if (reply := running.replies.pop(0)) is not SILENCE:
            return reply
        over.wait()

    over = threading.Event()
    with services.serving(answer) as running:
        yield running
        over.set()


def score(server, *replies, **options):
    server.replies = list(replies)
    reward = {"type": "http", "url": server.url, **options}
    samples = [kit.sample(prompt="é", text="a", n=1), kit.sample(prompt="b", text="c", n=nan)]
    return Scorer(kit.settings(rewards=[reward])).score(samples, 1, False).total


def test_the_exchange_outlasts_an_outage(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password else")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    outage = [(503, ""), HANGING_UP, (429, ""), (522, "")] * 5
    assert score(server, *outage, ANSWER, headers={"Authorization": "k"}) == [0.5, None]
    assert server.asked.headers["Authorization"] == "k"
    assert "The server of the reward 'http' failed (status 503); retrying" in notices.take()
    assert server.asked.json == {
        "prompts": ["é", "b"],
        "responses": ["a", "c"],
        "columns": {"n": [1, None]},
    }


def test_a_redirect_is_followed_without_reading_its_body(server):
    assert score(server, (307, ENDLESS, {"Location": "/score/"}), ANSWER) == [0.5, None]
    assert server.asked.path == "/score/" and server.asked.json["responses"] == ["a", "c"]


def test_a_connection_that_is_dropped_in_silence_is_tried_again(server):
    server.replies = [ANSWER, SILENCE, ANSWER]
    client = RewardClient(HttpReward(url=server.url, timeout=10), server.url, {})
    with client.posting() as post:
        assert post({}).ok and post({}).ok and not server.replies


def test_an_outage_that_outlasts_the_timeout_is_named_without_the_url():
    url = f"http://127.0.0.1:{free_port()}/?key=secret"
    client = RewardClient(HttpReward(url=url, timeout=0.3), url, {})
    with (
        client.posting() as post,
        pytest.raises(RewardError, match=r"`timeout` of 0\.3 s") as error,
    ):
        post({})
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([(503, ""), (500, "out of memory")], r"\(status 500\).*`retries` of 1.*out of memory"),
        ([(404, "no such page")], "status 404: no such page"),
        ([(200, "<html>")], "should get"),
        ([(200, '{"rewards": [1]}')], "1 scores for 2 samples"),
        ([(200, ENDLESS)], "over the limit of 32,000,000 bytes"),
        ([(503, ENDLESS)], "over the limit of 32,000,000 bytes"),
        (
            [(200, repeat(gzip.compress(bytes(2**21))), {"Content-Encoding": "gzip"})],
            "32,000,000 bytes",
        ),
        ([(200, '{"rewards": ' + "[" * 100 + "]" * 100 + "}")], "limit of 100 levels"),
        ([(200, "[" * 10_000 + "]" * 10_000)], "limit of 100 levels"),
    ],
)
def test_a_bad_reply_is_an_error_and_never_a_zero(server, replies, message):
    with pytest.raises(RewardError, match=message):
        score(server, *replies, retries=1)


def test_without_retries_a_silent_server_is_asked_once(server):
    with pytest.raises(RewardError, match=r"failed \(no answer\)"):
        score(server, SILENCE, ANSWER, retries=0, timeout=0.3)
