"""Sessions with one MCP server, and telling the server's failures from the policy's."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import httpx2
import mcp
from anyio.from_thread import start_blocking_portal
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError, SessionNotFoundError

from ray_rlhf.config.env import McpServer
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.input_limits import MCP_TOOLS, OverLimit
from ray_rlhf.core.retrying import Outage, Service
from ray_rlhf.envs.mcp import ServerFailed
from ray_rlhf.envs.mcp.content import result_text
from ray_rlhf.envs.mcp.transports import START_SECONDS, command_transport, http_transport

T = TypeVar("T")


class McpClient:
    """A session starts when it is needed, and lasts until `close`. Every method blocks.

    Each keeps its own time, so that neither a server's start nor an outage counts as the policy's.
    """

    def __init__(self, server: McpServer, timeout: float) -> None:
        self.server, self.timeout = server, timeout
        self.service = Service(f"The MCP server {server.name}")
        self.session: Any = None
        self._resources = ExitStack()
        self._schemas: dict[str, dict[str, Any]] = {}
        self._mode = "auto"
        self._calls = 0  # that this session has answered
        self._refusal: Exception | None = None  # of the last HTTP request

    def schemas(self, waits_for_server: bool = True) -> dict[str, dict[str, Any]]:
        """By the tools' names. Without `waits_for_server`, a failure to connect is lasting."""
        if not self._schemas:
            self._retrying(partial(self._open, waits_for_server))
        return self._schemas

    def offers(self, name: str) -> bool:
        return name in (self.server.only or self.schemas())

    def call(self, name: str, /, **arguments: Any) -> str:
        """Raises `ServerFailed`, or else an error that the policy should see."""
        result = self._retrying(partial(self._call, name, arguments))
        if result.is_error:
            raise RuntimeError(result_text(result))
        return result_text(result)

    def close(self) -> BaseException | None:
        """End the session, and with it a command's process. Returns any error of its transport."""
        self.session, self._calls = None, 0
        try:
            self._resources.close()
        except Exception as error:
            return _innermost(error)
        return None

    def _retrying(self, attempt: Callable[[], T]) -> T:
        try:
            return self.service.call(attempt)
        except (Outage, InputError) as error:
            raise self._failure("service", f"failed: {error}") from None

    def _open(self, waits_for_server: bool = True) -> None:
        self._refusal = None
        try:
            self._connect()
            if self._refusal:  # of a notification, which the SDK only logs
                raise self._refusal
        except Exception as error:
            cause = self.close() or _innermost(error)
            if self._refusal:
                raise self._refusal from None
            if waits_for_server and self.server.is_url and _is_network_error(cause):
                raise Outage(_network_cause(cause)) from None
            raise InputError(first_line(cause)) from None

    def _connect(self) -> None:
        if self.server.is_url:
            transport = http_transport(self.server, self.timeout, self._refused)
        else:
            transport = command_transport(self.server)
        client = mcp.Client(
            transport, read_timeout_seconds=START_SECONDS, mode=self._mode, cache=None
        )
        self.portal = self._resources.enter_context(start_blocking_portal())
        self.session = self._resources.enter_context(self.portal.wrap_async_context_manager(client))
        if not client.session.discover_result:  # an older server need not be probed again
            self._mode = "legacy"
        self._schemas = self._list_tools()  # the SDK needs the list too, to check results

    def _list_tools(self) -> dict[str, dict[str, Any]]:
        cursors: set[str | None] = set()
        tools, cursor = [], None
        while cursor not in cursors:  # the last page has no cursor, like the first
            cursors.add(cursor)
            page = self.portal.call(partial(self.session.list_tools, cursor=cursor))
            tools += page.tools
            cursor = page.next_cursor
            MCP_TOOLS.check(max(len(tools), len(cursors)), "its list")
        return {
            tool.name: {
                "name": tool.name,
                "description": tool.description or "",
                "parameters": tool.input_schema,
            }
            for tool in tools
        }

    def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        if not self.session:
            self._open()
        self._refusal = None
        try:
            result = self.portal.call(self.session.call_tool, name, arguments, self.timeout)
        except mcp.MCPError as error:
            raise self._diagnose(name, error) from None
        self._calls += 1
        return result

    def _diagnose(self, name: str, error: Any) -> BaseException:
        """An `Outage` is retried, and an `InputError` ends the run."""
        cause, is_url = self._refusal or error, self.server.is_url
        inherited = self.server.stateless and self._calls  # another episode may have broken it
        if isinstance(cause, ConnectionClosedError) and not is_url:
            cause = self.close() or cause
        match cause:
            case OverLimit():
                return self._failure("unusable", f"answered '{name}', but {cause}")
            case RequestTimeoutError() if is_url and not self._is_answering():
                return Outage("no answer", lasted=self.timeout)
            case RequestTimeoutError():
                seconds = f"{self.timeout:g} s (env.timeout)"
                return self._failure("timeout", f"gave no answer to '{name}' within {seconds}")
            case SessionNotFoundError() if self._calls and not self.server.stateless:
                return InputError(
                    "it ended an episode's session. If it keeps no state, set `stateless: true`"
                )
            case SessionNotFoundError():
                self.close()
                return Outage("it ended a session")
            case ConnectionClosedError() if is_url or inherited:
                return Outage(_network_cause(cause))
            case ConnectionClosedError():
                return self._failure("died", f"was lost during '{name}'")
            case mcp.MCPError() if is_url and cause.message == "Not Found":  # a gateway's 404
                return Outage("status 404")
        return cause

    def _is_answering(self) -> bool:
        try:
            request = self.portal.start_task_soon(self.session.list_tools)
            return bool(request.result(self.timeout))
        except (mcp.MCPError, TimeoutError):
            request.cancel()
            return False

    def _refused(self, error: Exception) -> None:
        self._refusal = error

    def _failure(self, kind: str, what: str) -> ServerFailed:
        return ServerFailed(kind, f"the MCP server {self.server.name} {what}")


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _is_network_error(error: BaseException) -> bool:
    lost = isinstance(error, mcp.MCPError) and error.message == "Not Found"
    return lost or isinstance(
        error, ConnectionClosedError | RequestTimeoutError | httpx2.TransportError
    )


def _network_cause(error: BaseException) -> str:
    """Only the type of the HTTP client's error, whose text may quote a header."""
    return type(error.__cause__).__name__ if error.__cause__ else first_line(error)
