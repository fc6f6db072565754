"""Calling a vLLM server's HTTP API."""

import json
import math
import selectors
import threading
import time
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from ray_rlhf.errors import RunError

_CHECK_SECONDS = 5.0  # between checks of its health, while an answer is awaited
_SILENT_SECONDS = 120  # a server that does not answer that check for so long counts as dead
_POST_SECONDS = 3600.0  # to load an adapter, to sleep or to wake


class ServerDown(RunError):
    """The server is dead, or has forgotten the adapter. It may come back."""


class Refused(RunError):
    """The server lives, and answered with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """A call waits while the server is healthy, up to its deadline. It never uses a proxy."""

    def __init__(self, url: str, key: str | None = None) -> None:
        self.url, self.headers = url, {"Content-Type": "application/json"}
        if key:
            self.headers["Authorization"] = f"Bearer {key}"
        self.checking, self.checked_at, self.was_healthy = threading.Lock(), 0.0, True

    def get(self, path: str) -> Any:
        return self._call("GET", path, None)

    def post(
        self, path: str, body: dict[str, Any] | None = None, seconds: float = _POST_SECONDS
    ) -> Any:
        return self._call("POST", path, json.dumps(body or {}), seconds)

    def healthy(self) -> bool:
        try:
            return self._send("GET", "/health", None)[0] == 200
        except ServerDown:
            return False

    def complete(
        self, seconds: float = _POST_SECONDS, /, **options: Any
    ) -> tuple[list[int], list[float]]:
        """The sampled ids and their log-probs. No default of the server's changes the sampling."""
        neutral = dict(min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
        body = neutral | {"logprobs": 0, "return_token_ids": True} | options
        answer = self.post("/v1/completions", body, seconds)
        try:
            (choice,) = answer["choices"]
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if len(ids) == len(logprobs) and choice.get("finish_reason") != "abort":
                return ids, logprobs
        except (KeyError, TypeError, ValueError):
            raise Refused(f"vLLM at {self.url} returns no token ids with log-probs") from None
        raise ServerDown("it dropped a request")

    def _call(self, method: str, path: str, body: str | None, seconds: float = 0) -> Any:
        status, text = self._send(method, path, body, seconds)
        if status == 200:
            try:
                return json.loads(text)
            except ValueError:  # as after loading an adapter
                return None
        if status >= 500 and not self.healthy():
            raise ServerDown(f"it answered with status {status}")
        raise Refused(f"vLLM at {self.url} answered {path} with {status}: {text:.400}", status)

    def _send(
        self, method: str, path: str, body: str | None, seconds: float = 0
    ) -> tuple[int, str]:
        """On a new connection, since one that the server has closed would look like a death."""
        url = urlsplit(self.url)
        kind = HTTPSConnection if url.scheme == "https" else HTTPConnection
        try:
            with closing(kind(url.netloc, timeout=_SILENT_SECONDS)) as connection:
                connection.request(method, url.path + path, body, self.headers)
                if body:
                    self._await_answer(connection, seconds)
                    # Under TLS, the socket is readable before the answer.
                    connection.sock.settimeout(seconds if seconds < math.inf else None)
                reply = connection.getresponse()
                return reply.status, reply.read().decode(errors="replace")
        except (OSError, HTTPException) as error:
            raise ServerDown(f"it gave no answer ({error})") from None

    def _await_answer(self, connection: HTTPConnection, seconds: float) -> None:
        """A server whose engine has died may keep a call open for ever."""
        deadline = time.monotonic() + seconds
        with selectors.PollSelector() as selector:
            selector.register(connection.sock, selectors.EVENT_READ)
            while not selector.select(_CHECK_SECONDS):
                with self.checking:  # one check serves all the waiting threads
                    if time.monotonic() > self.checked_at + _CHECK_SECONDS:
                        self.was_healthy, self.checked_at = self.healthy(), time.monotonic()
                    if not self.was_healthy:
                        raise ServerDown("it stopped answering")
                if time.monotonic() > deadline:
                    raise ServerDown(f"it left a request unanswered for {seconds:.0f} s")
