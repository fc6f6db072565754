"""A real MCP server, which lists one tool a page. As a program it uses stdio."""

import os
from collections import Counter

import anyio
from mcp import stdio_server, types
from mcp.server import Server

TOOLS = ["count", "reply", "environment", "large", "hang", "crash"]
counts = Counter()


async def list_tools(context, parameters):
    page = int((parameters and parameters.cursor) or 0)
    tool = types.Tool(name=TOOLS[page], input_schema={"type": "object"})
    more = str(page + 1) if page + 1 < len(TOOLS) else None
    return types.ListToolsResult(tools=[tool], next_cursor=more)


async def call_tool(context, parameters):
    match parameters.name:
        case "reply":
            return types.CallToolResult.model_validate(parameters.arguments)
        case "count":
            session = context.request and context.request.headers.get("mcp-session-id")
            counts[session] += 1
            text = str(counts[session])
        case "environment":
            text = " ".join(f"{name}={value}" for name, value in os.environ.items())
        case "large":
            text = "x" * parameters.arguments["size"]
        case "hang":
            await anyio.sleep(30)
        case "crash":
            os._exit(1)
    return types.CallToolResult(content=[types.TextContent(text=text)])


def new_server():
    return Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def main():
    async with stdio_server() as streams:
        server = new_server()
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    anyio.run(main)
