"""Calling a vLLM server's HTTP API."""

import json
import threading
import time
from concurrent.futures import Future, wait
from typing import Any

from ray_rlhf.core.errors import RunError
from ray_rlhf.core.http_client import HttpClient, HttpReply, Unusable
from ray_rlhf.core.retrying import Outage, Service, raise_if_passing
from ray_rlhf.rollout.vllm.images import ImagePrompt

OUTAGE_SECONDS = 600  # enough for a full queue to move, or for an owner to start a server again
LOAD_ADAPTER = "/v1/load_lora_adapter"
_GENERATE = "/inference/v1/generate"  # the only route that takes token ids together with images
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


class ImagesRefused(Refused):
    """The server takes no images with token ids, or gives them other tokens than we do."""


class Client:
    """A call is awaited, and repeated, while the server is healthy. It never uses a proxy."""

    def __init__(self, url: str, key: str | None = None) -> None:
        # The server closes idle connections, and a call on one of those would fail.
        headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self.url, self.http = url, HttpClient(headers, connections=2**14, use_proxy=False)
        self.checking, self.checked_at, self.was_healthy = threading.Lock(), 0.0, True
        self.service = self._service()

    def get(self, path: str) -> Any:
        return self._call(path, None, _SILENT_SECONDS)

    def post(
        self, path: str, body: dict[str, Any] | None = None, seconds: float = _POST_SECONDS
    ) -> Any:
        return self._call(path, json.dumps(body or {}), seconds)

    def abandon(self) -> None:
        """The calls that are under way are not repeated."""
        abandoned, self.service = self.service, self._service()
        abandoned.abandon()

    def health(self) -> int | None:
        """The status of its health check, or None if it gives no answer."""
        request = self.http.start(f"{self.url}/health", None, _SILENT_SECONDS)
        try:
            return request.result(_SILENT_SECONDS).status
        except (Outage, Unusable, TimeoutError):
            return None

    def healthy(self) -> bool:
        return self.health() == 200

    def complete(
        self, seconds: float = _POST_SECONDS, /, images: ImagePrompt | None = None, **options: Any
    ) -> tuple[list[int], list[float]]:
        """The sampled ids and their log-probs. No default of the server's changes the sampling."""
        neutral = dict(min_p=0, repetition_penalty=1, presence_penalty=0, frequency_penalty=0)
        options = neutral | {"logprobs": 0} | options
        try:
            if images:
                (choice,) = self._generate(images, options, seconds)["choices"]
                logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
            else:
                body = options | {"return_token_ids": True}
                (choice,) = self.post("/v1/completions", body, seconds)["choices"]
                logprobs = choice["logprobs"]["token_logprobs"]
            if len(choice["token_ids"]) == len(logprobs) and choice.get("finish_reason") != "abort":
                return choice["token_ids"], logprobs
        except (KeyError, TypeError, ValueError):
            raise Refused(f"vLLM at {self.url} returns no token ids with log-probs") from None
        raise ServerDown("it dropped a request")

    def _generate(self, images: ImagePrompt, options: dict[str, Any], seconds: float) -> Any:
        ours, model = options.pop("prompt"), options.pop("model")
        body = {
            "model": model,
            "token_ids": images.ids,
            "content_parts": [{"type": "image_url", "url": url} for url in images.urls],
            "sampling_params": options,
            "return_token_ids": True,
        }
        try:
            answer = self.post(_GENERATE, body, seconds)
        except Refused as error:
            if error.status in (400, 403):
                raise ImagesRefused(str(error)) from None
            raise
        if (theirs := answer["prompt_token_ids"]) != ours:
            raise ImagesRefused(
                f"vLLM at {self.url} gives a prompt with images other tokens than the run does "
                f"({len(theirs)} against {len(ours)})"
            )
        return answer

    def _service(self) -> Service:
        return Service(f"vLLM at {self.url}", OUTAGE_SECONDS)

    def _call(self, path: str, body: str | None, seconds: float) -> Any:
        try:
            reply = self.service.call(lambda: self._attempt(path, body, seconds))
        except (Outage, Unusable) as error:
            raise Refused(f"vLLM at {self.url} keeps failing on {path}: {error}") from None
        if not reply.ok:
            said = f"{reply.status}: {reply.text:.400}"
            raise Refused(f"vLLM at {self.url} answered {path} with {said}", reply.status)
        return reply.json

    def _attempt(self, path: str, body: str | None, seconds: float) -> HttpReply:
        """A healthy server answers 503 when its queue is full, and 500 to a bad adapter."""
        try:
            request = self.http.start(self.url + path, body, seconds + 2 * _CHECK_SECONDS)
            reply = self._awaited(request, seconds)
            if (path, reply.status) != (LOAD_ADAPTER, 500) or not self.healthy():
                raise_if_passing(reply.status, reply.headers, reply.text)
        except Outage as outage:
            if not self.healthy():
                raise ServerDown(f"it failed ({outage})") from None
            raise
        return reply

    def _awaited(self, request: Future[HttpReply], seconds: float) -> HttpReply:
        """A server whose engine has died may keep a call open for ever."""
        deadline = time.monotonic() + seconds
        while wait([request], _CHECK_SECONDS).not_done:
            with self.checking:  # one check serves all the waiting threads
                if time.monotonic() > self.checked_at + _CHECK_SECONDS:
                    self.was_healthy, self.checked_at = self.healthy(), time.monotonic()
                if not self.was_healthy:
                    raise ServerDown("it stopped answering")
            if time.monotonic() > deadline:
                raise ServerDown(f"it left a request unanswered for {seconds:.0f} s")
        return request.result()
