"""The tools of an MCP server, through the official SDK."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray_rlhf.config.env import McpServer
from ray_rlhf.errors import InputError

_LOST = (-32000, -32001)  # the SDK's codes for a closed connection and a timeout


class ServerLost(BaseException):
    """Not an Exception, because it is no fault of the policy's and must not become a result."""


def sdk() -> Any:
    try:
        import mcp
    except ImportError:
        raise InputError("an MCP server needs the SDK: pip install 'ray-rlhf[mcp]'") from None
    return mcp


class McpClient:
    """A connected server. Its methods block."""

    def __init__(self, client: Any, portal: Any) -> None:
        self.client, self.portal = client, portal

    def schemas(self) -> list[dict[str, Any]]:
        page = self.portal.call(self.client.list_tools)
        tools = list(page.tools)
        while cursor := page.next_cursor:
            page = self.portal.call(lambda: self.client.list_tools(cursor=cursor))
            tools += page.tools
        return [
            {"name": one.name, "description": one.description or "", "parameters": one.input_schema}
            for one in tools
        ]

    def call(self, name: str, /, **arguments: Any) -> str:
        try:
            result = self.portal.call(self.client.call_tool, name, arguments)
        except Exception as error:
            if getattr(error, "code", _LOST[0]) in _LOST:
                raise ServerLost(f"the MCP server was lost during '{name}': {error}") from None
            raise
        text = "\n".join(getattr(part, "text", f"[{part.type}]") for part in result.content)
        if result.is_error:
            raise RuntimeError(text)
        return text or json.dumps(result.structured_content, ensure_ascii=False)


@contextmanager
def connect(server: McpServer, timeout: float | None = None) -> Iterator[McpClient]:
    """A command gets this process's variables, and `python` in it is this Python."""
    mcp = sdk()
    from anyio.from_thread import start_blocking_portal

    target: Any = server.mcp
    if not server.is_url:
        command, *arguments = shlex.split(server.mcp)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        given = mcp.StdioServerParameters(
            command=command, args=arguments, env=os.environ | {"PATH": path}
        )
        target = mcp.stdio_client(given, errlog=sys.__stderr__)
    client = mcp.Client(target, read_timeout_seconds=timeout)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield McpClient(client, portal)
