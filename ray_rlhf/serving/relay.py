"""Submits a request's calls to the backend, and sends the client what comes back."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ray_rlhf.core.errors import first_line
from ray_rlhf.serving.apis.exchange import Exchange, Json, error_body
from ray_rlhf.serving.calls import ApiError, Backend, Completion, Delta

Event = Delta | Completion | ApiError | ClientDisconnect
Inbox = asyncio.Queue[tuple[int, Event]]  # each event with its call's index

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Mailbox:
    """Carries events from any thread to the event loop, which one decode step wakes only once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._waking = loop, False
        self._events: deque[tuple[Inbox, int, Event]] = deque()

    def post(self, inbox: Inbox, index: int, event: Event) -> None:
        if self._loop.is_closed():
            return
        self._events.append((inbox, index, event))
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(self._sort)

    def _sort(self) -> None:
        self._waking = False
        while self._events:
            inbox, index, event = self._events.popleft()
            inbox.put_nowait((index, event))


class Relay(Response):
    """A response whose status is not known until the backend has answered.

    However it ends, the calls that have not ended are cancelled.
    """

    def __init__(
        self, exchange: Exchange, backend: Backend, key: str | None, mailbox: Mailbox
    ) -> None:
        super().__init__()
        self._exchange, self._backend, self._key, self._mailbox = exchange, backend, key, mailbox
        self._inbox: Inbox = asyncio.Queue()
        self._cancels: dict[int, Callable[[], None]] = {}
        self._streaming = False  # whether a stream's headers have been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        try:
            await self._answer(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = as_api_error(error)
            if self._streaming:
                await _send_text(send, self._exchange.error_event(refusal), last=True)
            else:
                await error_response(refusal)(scope, receive, send)
        finally:
            watcher.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for index, call in enumerate(self._exchange.calls):
                deliver = partial(self._mailbox.post, self._inbox, index)
                self._cancels[index] = self._backend.submit(self._key, call, deliver)
            if self._exchange.streamed:
                await self._stream(send)
            else:
                await json_response(await self._collect())(scope, receive, send)
        finally:
            for cancel in self._cancels.values():
                cancel()

    async def _collect(self) -> Json:
        while not self._exchange.finished:
            index, event = await self._next()
            if isinstance(event, Completion):
                self._exchange.complete(index, event)
        return self._exchange.body()

    async def _stream(self, send: Send) -> None:
        """The headers wait for an event of each prompt, since any of them may yet be refused."""
        exchange = self._exchange
        unheard = set(range(len(exchange.calls) // exchange.n))
        pending = list(exchange.opening_events())
        while not exchange.finished:
            index, event = await self._next()
            pending += exchange.events(index, event)
            unheard.discard(index // exchange.n)
            if not exchange.finished and (unheard or not self._inbox.empty()):
                continue
            if not self._streaming:
                self._streaming = True
                await send(
                    {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
                )
            await _send_text(send, "".join(pending), last=exchange.finished)
            pending.clear()

    async def _next(self) -> tuple[int, Delta | Completion]:
        index, event = await self._inbox.get()
        if isinstance(event, Completion | ApiError):
            self._cancels.pop(index, None)
        if isinstance(event, Exception):
            raise event
        return index, event

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._inbox.put_nowait((0, ClientDisconnect()))


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    return ApiError(f"The server failed: {type(error).__name__}: {first_line(error)}", 500)


def json_response(
    body: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")


def error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    return json_response(error_body(error), error.status, headers)


async def _send_text(send: Send, text: str, last: bool) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": not last})
