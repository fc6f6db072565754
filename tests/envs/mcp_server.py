"""A real MCP server, on standard input and output."""

import os

from mcp.server.mcpserver import MCPServer

server = MCPServer("sums")


@server.tool()
def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


server.run()
