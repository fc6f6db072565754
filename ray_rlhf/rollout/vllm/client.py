"""Calling a vLLM server's HTTP API."""

from dataclasses import dataclass, field
from typing import Any

import requests

from ray_rlhf.errors import RunError

QUICK_SECONDS = 30
_ANSWER_SECONDS = 3600  # a server that is silent for so long counts as dead


class ServerDown(RunError):
    """The server is dead, or has forgotten the adapter. It may come back."""


class Refused(RunError):
    """The server lives, and answered with an error."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(default=None, repr=False)

    def get(self, path: str) -> Any:
        return self._call("GET", path, None, QUICK_SECONDS)

    def post(
        self, path: str, body: dict[str, Any] | None = None, seconds: float = _ANSWER_SECONDS
    ) -> Any:
        return self._call("POST", path, body, seconds)

    def healthy(self) -> bool:
        try:
            return self._send("GET", "/health", None, QUICK_SECONDS).ok
        except ServerDown:
            return False

    def complete(self, **options: Any) -> tuple[list[int], list[float]]:
        """The sampled ids and their log-probs. No default of the server's changes the sampling."""
        neutral = dict(min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
        body = neutral | {"logprobs": 0, "return_token_ids": True} | options
        answer = self.post("/v1/completions", body)
        try:
            (choice,) = answer["choices"]
            ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if len(ids) == len(logprobs) and choice.get("finish_reason") != "abort":
                return ids, logprobs
        except (KeyError, TypeError, ValueError):
            raise Refused(f"vLLM at {self.url} returns no token ids with log-probs") from None
        raise ServerDown("it dropped a request")

    def _call(self, method: str, path: str, body: Any, seconds: float) -> Any:
        reply = self._send(method, path, body, seconds)
        is_json = reply.content and "json" in reply.headers.get("Content-Type", "")
        if reply.ok:
            return reply.json() if is_json else None
        if reply.status_code >= 500 and not self.healthy():
            raise ServerDown(f"it answered with status {reply.status_code}")
        message = f"vLLM at {self.url} answered {path} with {reply.status_code}: {reply.text:.400}"
        raise Refused(message, reply.status_code)

    def _send(self, method: str, path: str, body: Any, seconds: float) -> requests.Response:
        """On a new connection, since one that the server has closed would look like a death."""
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with requests.Session() as session:
            session.trust_env = False  # no proxy
            try:
                timeout = QUICK_SECONDS, seconds
                return session.request(
                    method, self.url + path, json=body, headers=headers, timeout=timeout
                )
            except requests.RequestException as error:
                raise ServerDown(f"it gave no answer ({type(error).__name__})") from None
