import json

import pytest

from ray_rlhf.core.http_client import HttpClient
from ray_rlhf.core.retrying import Outage
from tests import services

VALUE = {"rewards": [-1.5e-7, True, None, {"failed": 'é 😀 "\n'}]}
WHOLE = json.dumps(VALUE, ensure_ascii=False).encode()


@pytest.fixture
def reply_to():
    """The reply of a server that sends this body, and then closes the connection."""

    def reply(body, status=200, headers=None):
        server.answer = lambda _: (status, body, headers or {})
        return HttpClient({}, use_proxy=False).start(server.url, "{}", 60).result()

    with services.serving() as server:
        yield reply


@pytest.mark.parametrize("headers", [{}, {"Content-Length": ""}, {"Content-Length": len(WHOLE)}])
def test_a_reply_that_is_cut_off_at_any_byte_is_an_outage(reply_to, headers):
    for size in range(len(WHOLE)):
        with pytest.raises(Outage):
            reply_to(WHOLE[:size], headers=headers)
    assert reply_to(WHOLE, headers=headers).json == VALUE


@pytest.mark.parametrize(
    ("body", "status", "headers"),
    [
        ("", 200, {"Content-Length": 0}),
        ("{", 200, {"Content-Length": 1}),
        ("", 204, {}),
        ("", 404, {}),
        ("ok", 200, {}),
        ("{'rewards': [1]}", 200, {}),
    ],
)
def test_a_whole_reply_that_is_not_json_is_no_outage(reply_to, body, status, headers):
    reply = reply_to(body, status, headers)
    assert (reply.status, reply.text, reply.json) == (status, body, None)
