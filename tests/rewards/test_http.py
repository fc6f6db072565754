import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ray_rlhf import RewardError
from ray_rlhf.rewards.scorer import Scorer
from tests import kit


class Scripted(BaseHTTPRequestHandler):
    """Gives the server's `replies` in turn; None stands for silence."""

    def do_POST(self):
        self.server.asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if (reply := self.server.replies.pop(0)) is None:
            self.server.over.wait()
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


def test_the_exchange_outlasts_a_busy_server(server):
    assert score(server, (503, ""), (200, '{"rewards": [0.5, null]}')) == [0.5, None]
    assert server.asked == {
        "prompts": ["é", "b"],
        "responses": ["a", "c"],
        "columns": {"n": [1, 2]},
    }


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
