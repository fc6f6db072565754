"""The SDK's two transports, with our headers, environment and limit on a reply's size."""

import codecs
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from encodings import utf_8
from functools import cache
from pathlib import Path
from typing import Any

import httpx2
import mcp
from mcp.client.streamable_http import streamable_http_client

from ray_rlhf.config.env import McpServer
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import REPLY_SIZE
from ray_rlhf.core.retrying import Outage, raise_if_passing

START_SECONDS = 120
_CONNECT_SECONDS = 30
_ssl_context = cache(httpx2.create_ssl_context)  # slow to build for each episode


def command_transport(server: McpServer) -> Any:
    """The SDK adds HOME, USER and the like. `python` in the command is this Python."""
    command, *arguments = shlex.split(server.mcp)
    path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    parameters = mcp.StdioServerParameters(
        command=command, args=arguments, env={"PATH": path} | server.env, encoding=_SHORT_LINES.name
    )
    return mcp.stdio_client(parameters, errlog=sys.__stderr__)


@asynccontextmanager
async def http_transport(
    server: McpServer, timeout: float, report: Callable[[Exception], None]
) -> AsyncIterator[Any]:
    """The SDK hides a reply's status, so `report` is told why a request is about to fail."""

    def refusal(error: Exception) -> Exception:
        report(error)
        return httpx2.RequestError(str(error))  # which fails the request, but not the session

    async def hurry(request: httpx2.Request) -> None:
        """The SDK sends nothing else until the server has accepted a notification."""
        if request.method == "POST" and "id" not in json.loads(request.content):
            request.extensions["timeout"] = httpx2.Timeout(timeout / 2).as_dict()

    async def check(response: httpx2.Response) -> None:
        async def bounded(size: int | None = None) -> AsyncIterator[bytes]:
            total = 0
            async for chunk in httpx2.Response.aiter_bytes(response, size):
                if (total := total + len(chunk)) > REPLY_SIZE.most:
                    raise refusal(REPLY_SIZE.error("the reply"))
                yield chunk

        if response.request.method != "POST":
            return
        vars(response)["aiter_bytes"] = bounded
        if response.is_error:
            await response.aread()
            try:
                _check_status(response)
            except (Outage, InputError) as error:
                raise refusal(error) from None

    http = httpx2.AsyncClient(
        headers=server.headers,
        verify=_ssl_context(),
        timeout=httpx2.Timeout(timeout + START_SECONDS, connect=_CONNECT_SECONDS),
        event_hooks={"request": [hurry], "response": [check]},
    )
    transport = streamable_http_client(
        server.mcp,
        http_client=http,
        max_sse_event_size=REPLY_SIZE.most,
        keep_open_on_network_error=True,
    )
    async with http, transport as streams:
        yield streams


def _check_status(response: httpx2.Response) -> None:
    """Other errors are the protocol's own, or an older server's answer to a newer request."""
    status = response.status_code
    is_probe = response.request.headers.get("mcp-method") == "server/discover"
    if status != 500 or not (is_probe or '"jsonrpc"' in response.text):
        raise_if_passing(status, response.headers, response.text)
    if status in (401, 403):
        raise InputError(f"status {status}; give it a valid token in `headers`")
    if status in (402, 429):
        raise InputError(f"status {status}: {response.text:.200}")


class _ShortLineDecoder(utf_8.IncrementalDecoder):
    """The SDK would gather a command's line for ever, and lets us choose only how to decode it."""

    line_bytes = 0

    def decode(self, data: Any, final: bool = False) -> str:
        lengths = [len(line) for line in data.split(b"\n")]
        lengths[0] += self.line_bytes
        REPLY_SIZE.check(max(lengths), "the reply")
        self.line_bytes = lengths[-1]
        return super().decode(data, final)


_SHORT_LINES = codecs.CodecInfo(
    utf_8.encode, utf_8.decode, incrementaldecoder=_ShortLineDecoder, name="utf_8_in_short_lines"
)
codecs.register({_SHORT_LINES.name: _SHORT_LINES}.get)
