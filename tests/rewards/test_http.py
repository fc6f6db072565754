import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ray_rlhf import RewardError, notices
from ray_rlhf.config.rewards import HttpReward
from ray_rlhf.rewards import client
from ray_rlhf.rewards.scorer import Scorer
from tests import kit
from tests.cluster.rig import free_port

ANSWER = 200, '{"rewards": [0.5, null]}'


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn; None stands for silence, and () for hanging up."""

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers = self.headers
        if (reply := self.server.replies.pop(0)) is None:
            self.server.over.wait()
        if not reply:
            return
        self.send_response(reply[0])
        self.end_headers()
        self.wfile.write(reply[1].encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as running:
        running.over = threading.Event()
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.over.set()
        running.shutdown()


def score(server, *replies, **options):
    server.replies = list(replies)
    reward = {"type": "http", "url": f"http://127.0.0.1:{server.server_port}/", **options}
    samples = [kit.sample(prompt="é", text="a", n=1), kit.sample(prompt="b", text="c", n=2)]
    return Scorer(kit.settings(rewards=[reward])).score(samples, 1, False).total


def test_the_exchange_outlasts_an_outage(server, monkeypatch):
    monkeypatch.setattr(client, "_LONGEST_PAUSE", 0.01)
    outage = [(503, ""), (), (429, ""), (522, "")] * 5
    assert score(server, *outage, ANSWER, headers={"X-Key": "k"}) == [0.5, None]
    assert server.headers["X-Key"] == "k"
    assert "The server of the reward 'http' failed (status 503); retrying" in notices.take()
    assert server.asked == {
        "prompts": ["é", "b"],
        "responses": ["a", "c"],
        "columns": {"n": [1, 2]},
    }


def test_a_connection_that_is_dropped_in_silence_is_tried_again(server):
    server.replies, url = [ANSWER, None, ANSWER], f"http://127.0.0.1:{server.server_port}/"
    caller = client.JsonClient("it", url, HttpReward(url=url))
    with caller.posting() as post:
        post({})
        caller.timeout = 10  # so that the request is repeated after a second
        assert post({}).ok and not server.replies


def test_retries_limits_the_attempts(server):
    with pytest.raises(RewardError, match="status 502"):
        score(server, (503, ""), (502, ""), ANSWER, retries=1)


def test_an_outage_that_outlasts_the_timeout_is_named_without_the_url():
    url = f"http://127.0.0.1:{free_port()}/?key=secret"
    caller = client.JsonClient("it", url, HttpReward(url=url, timeout=1))
    with caller.posting() as post, pytest.raises(RewardError, match=r"server: \S+ \S+ Conn.*d$"):
        post({})


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((500, "out of memory"), "status 500: out of memory"),
        ((200, "<html>"), "should get"),
        ((200, '{"rewards": [1]}'), "1 scores for 2 samples"),
        (None, "no answer within"),
    ],
)
def test_a_bad_reply_is_an_error_and_never_a_zero(server, reply, message):
    with pytest.raises(RewardError, match=message):
        score(server, reply, retries=0, timeout=30 if reply else 0.2)
