"""Sending JSON to a service over HTTP, and reading its reply within stated limits."""

import json
import math
import ssl
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import requests
from pydantic_core import from_json
from requests.adapters import HTTPAdapter

from ray_rlhf.core.errors import first_line
from ray_rlhf.core.input_limits import NESTING, REPLY_SIZE, OverLimit, check_structure
from ray_rlhf.core.retrying import Outage

_CONNECT_SECONDS = 30


class Unusable(Exception):
    """A request cannot be sent, or its reply is past a limit. The text holds no URL or header."""


@dataclass(frozen=True)
class HttpReply:
    status: int
    headers: Mapping[str, str]
    text: str
    json: Any  # None if the text is not JSON

    @property
    def ok(self) -> bool:
        return self.status < 400


class HttpClient:
    """Makes single attempts. Its callers repeat them, by `retrying.Service`."""

    def __init__(
        self, headers: Mapping[str, str], connections: int = 1, use_proxy: bool = True
    ) -> None:
        self.session = requests.Session()
        self.session.trust_env = use_proxy
        self.session.headers.update({"Content-Type": "application/json", **headers})
        if "Authorization" in self.session.headers:
            self.session.auth = lambda request: request  # or ~/.netrc would replace the header
        self.session.hooks["response"].append(_drop_body_of_redirect)
        for scheme in ("http://", "https://"):
            self.session.mount(scheme, HTTPAdapter(pool_maxsize=connections))

    def start(self, url: str, body: str | None, silence: float) -> Future[HttpReply]:
        """POST, or GET without a body. The future's error is an `Outage` or `Unusable`.

        It has a thread of its own, so the caller can stop waiting even for a reply that trickles.
        """
        future = Future[HttpReply]()

        def send() -> None:
            try:
                future.set_result(self._send(url, body, silence))
            except Exception as error:
                future.set_exception(_classified(error))

        threading.Thread(target=send, daemon=True).start()
        return future

    def _send(self, url: str, body: str | None, silence: float) -> HttpReply:
        method, content = "GET" if body is None else "POST", bytearray()
        timeout: Any = _CONNECT_SECONDS, silence if silence < math.inf else None
        with self.session.request(method, url, data=body, timeout=timeout, stream=True) as response:
            for piece in response.iter_content(2**16):
                content += piece
                REPLY_SIZE.check(len(content), "its reply")
        text = content.decode("utf-8-sig", errors="replace")
        if (value := _parsed(text)) is None and _is_cut_off(response, text):
            raise Outage("its reply was cut off")
        return HttpReply(response.status_code, response.headers, text, value)


def _drop_body_of_redirect(response: requests.Response, **_: Any) -> None:
    """requests would read it whole, however long it is."""
    if response.is_redirect:
        response.close()


def _parsed(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError:
        return None
    except RecursionError:
        raise NESTING.error("its reply") from None
    check_structure(value, "its reply")
    return value


def _is_cut_off(response: requests.Response, text: str) -> bool:
    """A reply without a length ends with its connection, so only its JSON shows an early end.

    A server that dies within its headers also gives such a reply.
    """
    has_length = response.raw.length_remaining is not None or response.raw.chunked
    if response.status_code == 200 and not has_length:
        try:
            from_json(text)
        except ValueError as error:
            return str(error).startswith("EOF")
    return False


def _classified(error: Exception) -> Exception:
    """It quotes the innermost error, since the outer ones quote the URL or a header."""
    if isinstance(error, OverLimit):
        return Unusable(str(error))
    cause: BaseException = error
    while cause.__context__:
        cause = cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Unusable(first_line(cause))
    if isinstance(error, ValueError | requests.TooManyRedirects):  # as for a malformed URL
        return Unusable(f"the request failed with {type(error).__name__}")
    return Outage(first_line(cause))
