"""The server itself: what it admits, how it fails, and what it cancels."""

import json
import logging
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import REQUEST_MARKS, REQUEST_SIZE
from ray_rlhf.serving.calls import ApiError, Delta
from ray_rlhf.serving.endpoint import Endpoint
from tests.serving.scripted import ASKED, REQUESTS, WAIT, Scripted, reply

TOO_LONG = ApiError("Too long.", code="context_length_exceeded", param="messages")
PIECE = Delta("", "He", [])
each_api = pytest.mark.parametrize("path", REQUESTS)


@pytest.fixture(scope="module")
def shared():
    with closing(Scripted()) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.script = lambda call: [reply()]
    shared.calls.clear()
    yield shared
    assert shared.open.empty() and shared.cancelled.empty()


def test_models_are_listed_and_found_by_name(server):
    (listed,) = server.post("models", "", method="GET")[1]["data"]
    assert openai.types.Model.model_validate(listed).id == "org/run"
    assert server.client.models.retrieve("org/run").id == "org/run"
    with pytest.raises(openai.NotFoundError, match="'gone' does not exist"):
        server.client.models.retrieve("gone")
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()


@each_api
def test_the_key_and_the_size_are_checked_before_the_body_arrives(server, path):
    promised = {"Content-Length": str(REQUEST_SIZE.most + 1)}
    assert server.refusal(path, "", promised) == (413, "request_too_large", None)
    for key in ("Bearer wrong", "key", ""):
        headers = promised | {"Authorization": key}
        assert server.refusal(path, "", headers) == (401, "invalid_api_key", None)


def test_an_oversized_body_is_refused_with_or_without_a_length(server):
    chunks = (b" " * 100_000 for _ in range(REQUEST_SIZE.most // 100_000 + 1))
    assert server.refusal("responses", chunks)[0] == 413
    assert server.refusal("completions", {"prompt": [0] * REQUEST_MARKS.most})[0] == 413
    with pytest.raises(openai.APIStatusError, match="64,000,000 bytes") as caught:
        server.client.responses.create(model="org/run", input="x" * REQUEST_SIZE.most)
    assert caught.value.status_code == 413
    assert server.client.responses.create(model="org/run", input="Hi").output_text == "Hello"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"model": ',
        b'{"input": "\xff"}',
        b'{"input": "\\ud800"}',
        b'{"\\udfff": 1}',
        b'{"temperature": NaN}',
        b'{"temperature": 1e999}',
        b'{"seed": ' + b"9" * 5000 + b"}",
        b'{"metadata": ' + b"[" * 101 + b"]" * 101 + b"}",
        b"[" * 100_000,
    ],
    ids=lambda body: repr(body[:20]),
)
def test_malformed_json_is_refused(server, body):
    assert server.refusal("responses", body) == (400, "invalid_json", None)


def test_unknown_paths_and_methods_get_openais_error(server):
    for path in ("embeddings", "models/../../docs", "completions/"):
        assert server.refusal(path, method="GET")[0] == 404
    assert server.refusal("completions", method="GET") == (405, "method_not_allowed", None)
    for page in ("docs", "redoc", "openapi.json"):
        with pytest.raises(openai.NotFoundError):
            server.client.get(server.endpoint.base_url.replace("v1", page), cast_to=object)


def test_a_web_page_cannot_drive_the_server(server):
    for kind in ("text/plain", "application/x-www-form-urlencoded", "text/plain;application/json"):
        assert server.refusal("completions", headers={"Content-Type": kind})[0] == 415
    for host in ("page.test", "localhost.page.test:80", "127.0.0.1.page.test", "[", ""):
        assert server.refusal("completions", headers={"Host": host})[:2] == (403, "invalid_host")
        assert server.refusal("models", headers={"Host": host}, method="GET")[0] == 403
    preflight = {"Origin": "http://page.test", "Access-Control-Request-Method": "POST"}
    with server.sent("completions", "", preflight, "OPTIONS") as connection:
        assert "access-control" not in str(connection.getresponse().headers).lower()
    assert not server.calls
    for host in ("localhost:8000", "LOCALHOST", "127.0.0.1:9", "[::1]:8000"):
        headers = {"Host": host, "Content-Type": "application/json; charset=utf-8"}
        assert server.post("completions", headers=headers)[0] == 200


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_a_backends_refusal_is_a_status(server, path, stream):
    unknown = {"stream": stream, "model": "gone"}
    assert server.refusal(path, unknown) == (404, "model_not_found", "model")
    server.script = lambda call: [TOO_LONG]
    assert server.refusal(path, {"stream": stream}) == (400, "context_length_exceeded", "messages")
    server.script = lambda call: 1 / 0
    status, answer = server.post(path, {"stream": stream})
    assert (status, answer["error"]["type"]) == (500, "server_error")
    assert "ZeroDivisionError" in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_one_prompts_error_is_the_status_and_cancels_the_others(server, stream):
    def late_error():
        piece_sent.wait(WAIT)
        yield TOO_LONG

    piece_sent = threading.Event()
    server.script = lambda call: [PIECE] if call.prompt == "short" else late_error()
    with server.sent("completions", {"prompt": ["short", "long"], "stream": stream}) as connection:
        server.open.get(timeout=WAIT)
        piece_sent.set()
        assert connection.getresponse().status == 400
    assert server.cancelled.get(timeout=WAIT).prompt == "short"


def test_a_call_that_submit_refuses_cancels_those_before_it(server):
    def script(call):
        if call.prompt == "long":
            raise TOO_LONG
        return []

    server.script = script
    assert server.refusal("completions", {"prompt": ["short", "long"]})[0] == 400
    assert server.cancelled.get(timeout=WAIT).prompt == "short"
    server.open.get(timeout=WAIT)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_an_error_within_a_stream_raises_in_the_client(server, api):
    server.script = lambda call: [PIECE]
    if api == "chat":
        stream = server.client.chat.completions.create(model="org/run", messages=ASKED, stream=True)
    else:
        stream = server.client.responses.create(model="org/run", input="Hi", stream=True)
    server.open.get(timeout=WAIT)(ApiError("The sampler died.", 500))
    with pytest.raises(openai.APIError, match="The sampler died"):
        list(stream)


@pytest.mark.parametrize(("stream", "events"), [(False, []), (True, []), (True, [PIECE])])
def test_a_client_that_goes_away_cancels_each_call(server, stream, events):
    server.script = lambda call: events
    with server.sent("chat/completions", {"stream": stream, "n": 2, "seed": 0}) as connection:
        delivers = [server.open.get(timeout=WAIT) for _ in range(2)]
        if events:
            assert connection.getresponse().readline().startswith(b"data: ")
    assert {server.cancelled.get(timeout=WAIT).seed for _ in delivers} == {(0, 0), (0, 1)}
    delivers[0](reply())
    server.script = lambda call: [reply()]
    assert server.post("completions")[0] == 200


def test_clients_at_once_each_get_their_own_stream(server):
    server.script = lambda call: [*(Delta("", c, []) for c in call.prompt), reply(call.prompt)]

    def echo(prompt):
        events = server.post("completions", {"prompt": prompt, "stream": True})[1]
        return "".join(event["choices"][0]["text"] for event in events[:-1])

    prompts = [f"{number} " * 20 for number in range(64)]
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(echo, prompts)) == prompts


def test_close_cancels_open_requests_and_says_nothing(capfd, caplog):
    caplog.set_level(logging.INFO)
    with closing(Scripted()) as server:
        server.script = lambda call: [PIECE]
        with socket.create_connection(("127.0.0.1", server.endpoint.port), WAIT) as raw:
            raw.sendall(b"not HTTP\r\n\r\n")
            assert raw.recv(100).startswith(b"HTTP/1.1 400")
        with (
            server.sent("responses", {"stream": True}) as streamed,
            server.sent("responses"),
            server.sent("responses", "{", {"Content-Length": "9"}),
        ):
            assert streamed.getresponse().status == 200
            delivers = [server.open.get(timeout=WAIT) for _ in range(2)]
            server.endpoint.close()
            assert server.cancelled.qsize() == 2
            delivers[0](reply())
    assert capfd.readouterr() == ("", "") and not caplog.records


def test_an_address_that_cannot_be_used_is_an_input_error(server):
    for port in (server.endpoint.port, 70_000):
        with pytest.raises(InputError, match=rf"cannot listen on 127\.0\.0\.1, port {port}"):
            Endpoint(server, port=port)


def test_a_process_with_tracing_on_reports_nothing_and_keeps_its_signals():
    program = """
import json, signal, sys, types, urllib.request
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from ray_rlhf.serving.endpoint import Endpoint

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
trace.set_tracer_provider(provider)
endpoint = Endpoint(types.SimpleNamespace(models=lambda key: []))
status = urllib.request.urlopen(endpoint.base_url + "/models").status
print(json.dumps([status, signal.getsignal(signal.SIGTERM), "torch" in sys.modules]))
endpoint.close()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stderr, json.loads(done.stdout)) == ("", [200, 0, False])
