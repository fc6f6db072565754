"""The endpoint's paths, and the checks that a request passes before its body is parsed."""

import asyncio
import ipaddress
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ray_rlhf.core.input_limits import REQUEST_MARKS, REQUEST_SIZE, Limit
from ray_rlhf.serving.apis.chat import ChatExchange
from ray_rlhf.serving.apis.completions import CompletionsExchange
from ray_rlhf.serving.apis.exchange import Exchange, Json
from ray_rlhf.serving.apis.fields import Fields, read_body
from ray_rlhf.serving.apis.history import History
from ray_rlhf.serving.apis.responses import ResponsesExchange
from ray_rlhf.serving.calls import ApiError, Backend
from ray_rlhf.serving.relay import Mailbox, Relay, as_api_error, error_response, json_response

Handler = Callable[[Request], Awaitable[Response]]


def build_app(backend: Backend, mailbox: Mailbox, loopback_name: str | None) -> FastAPI:
    """`loopback_name` is the host that the server was given, if that is on loopback."""
    history, started = History(), int(time.time())
    # Decoding a photo would stall every other request. One thread bounds the memory that it takes.
    decoder = ThreadPoolExecutor(1, "endpoint-images")

    def admit(request: Request) -> tuple[str | None, list[str]]:
        """The request's key, and the models that it may use."""
        if loopback_name is not None:
            _check_host(request.headers.get("host", ""), loopback_name)
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        key = (token.strip() or None) if scheme.lower() == "bearer" else None
        return key, backend.models(key)

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": started, "owned_by": "ray-rlhf"}

    async def models(request: Request) -> Response:
        return json_response({"object": "list", "data": list(map(card, admit(request)[1]))})

    async def model(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in admit(request)[1]:
            message = f"The model {name!r:.100} does not exist."
            raise ApiError(message, 404, "model_not_found", "model")
        return json_response(card(name))

    def api(read: Callable[[Fields, str | None], Exchange]) -> Handler:
        async def handle(request: Request) -> Response:
            key, _ = admit(request)
            body = await _body(request)
            if b"base64," in body:
                reading = decoder.submit(lambda: read(read_body(body), key))
                exchange = await asyncio.wrap_future(reading)
            else:
                exchange = read(read_body(body), key)
            return Relay(exchange, backend, key, mailbox)

        return handle

    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        exception_handlers={ApiError: _refuse, HTTPException: _refuse, Exception: _refuse},
        # By default, FastAPI reports to any OpenTelemetry exporter that the process has.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_route("/v1/chat/completions", api(lambda body, _: ChatExchange(body)), ["POST"])
    app.add_route("/v1/completions", api(lambda body, _: CompletionsExchange(body)), ["POST"])
    app.add_route(
        "/v1/responses", api(lambda body, key: ResponsesExchange(body, history, key)), ["POST"]
    )
    app.add_route("/v1/models", models, ["GET"])
    app.add_route("/v1/models/{name:path}", model, ["GET"])
    return app


def _check_host(header: str, own_name: str) -> None:
    """A web page can point its own domain at loopback, but its requests still name that domain."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
        local = name in ("localhost", own_name.lower()) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        local = False
    if not local:
        message = f"This server listens on loopback, and does not answer for {header!r:.100}."
        raise ApiError(message, 403, "invalid_host")


async def _body(request: Request) -> bytes:
    """A web page cannot send JSON's content type to another origin without CORS headers."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise ApiError("The Content-Type must be application/json.", 415, "unsupported_media_type")
    _check_size(REQUEST_SIZE, int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _check_size(REQUEST_SIZE, len(body))
    # Parsing millions of small values would stall every other request for seconds.
    _check_size(REQUEST_MARKS, sum(map(body.count, b",[{")))
    return bytes(body)


def _check_size(limit: Limit, size: int) -> None:
    if size > limit.most:
        raise ApiError(f"The body is over {limit}.", 413, "request_too_large")


async def _refuse(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(as_api_error(error))
    message = f"{error.detail}: {request.method} {request.scope['path']:.100}"
    code = "unknown_url" if error.status_code == 404 else "method_not_allowed"
    return error_response(ApiError(message, error.status_code, code), error.headers)
