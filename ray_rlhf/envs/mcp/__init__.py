"""The tools of MCP servers, through the official SDK, which is an optional dependency."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ray_rlhf.config.env import McpServer
from ray_rlhf.core.errors import InputError

if TYPE_CHECKING:
    from ray_rlhf.envs.mcp.client import McpClient


class ServerFailed(BaseException):
    """Not an Exception, because it must not become an observation.

    `kind` is "service" if the policy had no part in it, and otherwise as in `CallFailed`.
    """

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def client_of(server: McpServer, timeout: float) -> "McpClient":
    if not find_spec("mcp"):
        raise InputError("an MCP server needs the SDK: pip install 'ray-rlhf[mcp]'")
    from ray_rlhf.envs.mcp.client import McpClient

    return McpClient(server, timeout)
