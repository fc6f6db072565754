"""Servers on loopback that answer, and fail, as OpenAI, Azure OpenAI, vLLM and S3 document."""

import http.client
import json
import math
import threading
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

AZURE_PATH = "/openai/deployments/judge?api-version=2024-10-21"


@dataclass
class Asked:
    method: str
    path: str
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body or "null")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # for `Expect: 100-continue`

    def do_POST(self):
        self.close_connection = True
        if not (answer := self.server.answer(self._asked())):
            return
        status, body, headers = (*answer, {})[:3]
        body = json.dumps(body) if isinstance(body, dict) else body
        body = body.encode() if isinstance(body, str) else body
        with suppress(OSError):  # the caller has gone
            self.send_response_only(status)
            for name, value in (headers | {"Connection": "close"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    do_GET = do_PUT = do_HEAD = do_DELETE = do_POST

    def _asked(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Transfer-Encoding"] == "chunked":
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        return Asked(self.command, self.path, self.headers, body)


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(answer=None):
    """Its `answer` gives (status, body) or (status, body, headers) for an `Asked`, or hangs up."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.url = answer, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def forward(url, asked):
    del asked.headers["Transfer-Encoding"]
    with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(asked.method, asked.path, asked.body, dict(asked.headers))
        reply = connection.getresponse()
        return reply.status, reply.read(), dict(reply.headers)


class Outage:
    """An `answer` that is `failing` for `seconds`, from the first request at which it `starts`."""

    def __init__(self, working, failing, seconds, starts):
        self.working, self.failing, self.seconds, self.starts = working, failing, seconds, starts
        self.ends_at, self.failed = None, 0

    def __call__(self, asked):
        if not self.ends_at and self.starts(asked):
            self.ends_at = time.monotonic() + self.seconds
        if not self.ends_at or (left := self.ends_at - time.monotonic()) <= 0:
            return self.working(asked)
        self.failed += 1
        return self.failing(asked, left, left < self.seconds / 2)


def error(status, code, message="", headers=None, **fields):
    return status, {"error": {"code": code, "message": message, **fields}}, headers or {}


def completion(content, finish_reason="stop"):
    message = {"role": "assistant", "content": content}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason}]}


def judged_response(asked):
    return json.loads(asked.json["messages"][1]["content"])["response"]


def openai(asked):
    """A reasoning model that counts vowels, and gives its content in parts."""
    if asked.headers["Authorization"] != "Bearer openai-key":
        return error(401, "invalid_api_key")
    if asked.json.get("temperature", 1) != 1:
        return error(400, "unsupported_value", "Only 1 is supported.", param="temperature")
    score = min(sum(map(judged_response(asked).count, "aeiou")), 10)
    return completion([{"type": "text", "text": f"Score: {score}"}])


def azure(asked):
    """It scores by length, and filters a few responses."""
    if asked.headers["api-key"] != "azure-key" or "api-version=" not in asked.path:
        return error(401, "401")
    if not (score := len(judged_response(asked)) % 11):
        return error(400, "content_filter", "The response was filtered", param="prompt")
    return completion(f"Score: {score}")


def failing_openai(asked, left, is_late):
    if is_late:
        return error(429, "rate_limit_exceeded", headers={"retry-after-ms": f"{left * 1000:.0f}"})
    return error(503, "server_is_overloaded", type="service_unavailable_error")


def failing_azure(asked, left, is_late):
    return error(429, "429", "Rate limit is exceeded.", {"Retry-After": str(math.ceil(left))})


def failing_vllm(asked, left, is_late):
    """First its queue is full, and then it is gone."""
    if is_late:
        return None
    return (200, "") if asked.path == "/health" else error(503, 503, "The queue is full.")


def failing_s3(asked, left, is_late):
    text = "<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"
    return 503, "" if asked.method == "HEAD" else text


@contextmanager
def all_four(vllm_url, s3_url, seconds):
    """Yields the settings that use them, S3's endpoint, and the outage that each has in mid-run."""

    def at_request(number, marker):
        seen = []
        return lambda asked: marker in asked.path and (seen.append(1) or len(seen) >= number)

    plans = {
        "OpenAI": (openai, failing_openai, at_request(20, "/chat")),
        "Azure": (azure, failing_azure, at_request(30, "/chat")),
        "vLLM": (lambda asked: forward(vllm_url, asked), failing_vllm, at_request(45, "/v1/comp")),
        "S3": (lambda asked: forward(s3_url, asked), failing_s3, at_request(1, "/step-000001/")),
    }
    outages = {name: Outage(up, down, seconds, at) for name, (up, down, at) in plans.items()}
    with ExitStack() as stack:
        urls = {name: stack.enter_context(serving(one)).url for name, one in outages.items()}
        judge = {"type": "judge", "model": "judge", "rubric": "It is good."}
        rewards = [
            judge | {"url": f"{urls['OpenAI']}/v1", "api_key": "openai-key"},
            judge | {"url": urls["Azure"] + AZURE_PATH, "api_key": "azure-key"},
        ]
        settings = ["rollout.engine=vllm", f"rollout.vllm.urls=['{urls['vLLM']}']"]
        yield [*settings, f"rewards={json.dumps(rewards)}"], urls["S3"], outages
