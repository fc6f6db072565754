"""Checking the tools and the environment before training, and describing the tools to the model."""

import inspect
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

from ray_rlhf.config.base import suggest
from ray_rlhf.config.env import PYTHON_TOOL, EnvSettings, McpServer
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.user_code import user_errors
from ray_rlhf.core.errors import InputError, first_line
from ray_rlhf.core.redaction import scrubbing_errors, without_declared
from ray_rlhf.envs import forms
from ray_rlhf.envs.mcp import ServerFailed, client_of
from ray_rlhf.envs.python_tool import PythonTool


class Description(NamedTuple):
    tools: list[dict[str, Any]]  # JSON schemas, in OpenAI's form
    has_reward: bool


@scrubbing_errors()
def describe(settings: EnvSettings) -> Description:
    functions: list[dict[str, Any]] = []
    for tool in settings.tools:
        if isinstance(tool, McpServer):
            functions += _served(expanded(tool, "env.tools.0"), settings.timeout)
        elif tool == PYTHON_TOOL:
            functions.append(_schema(PYTHON_TOOL, PythonTool.python))
        else:
            functions.append(_schema(tool.rpartition(":")[2], settings.find(tool)))
    kind = environment_class(settings)
    if kind:
        functions += [_schema(*method) for method in forms.tool_methods(kind, settings).items()]
        if (
            not functions
            and not forms.takes_text(kind, settings)
            and not hasattr(kind, "get_reward")
        ):
            raise InputError(f"env.path: {kind.__name__} has no `step`, and no method for a tool")
    for name, count in Counter(function["name"] for function in functions).items():
        if count > 1:
            raise InputError(f"env: two tools are named '{name}'")
    tools = [{"type": "function", "function": function} for function in functions]
    return Description(tools, bool(settings.agent or (kind and forms.has_reward(kind, settings))))


def environment_class(settings: EnvSettings) -> type | None:
    """A factory function is called once, to see what it builds."""
    if not settings.path:
        return None
    kind = settings.find(settings.path)
    try:
        inspect.signature(kind).bind_partial(**settings.args)
    except TypeError as error:
        raise InputError(f"env.args: {settings.path.rpartition(':')[2]} {error}") from None
    if not inspect.isclass(kind):
        with user_errors("env.path"):
            kind = type(built := kind(**expanded(settings, "env").args))
            if forms.closes(kind):
                built.close()
    if not hasattr(kind, "reset") and not forms.is_skyrl(kind):
        raise InputError(f"env.path: {kind.__name__} has no `reset` method")
    if settings.form == "text" and not hasattr(kind, "step"):
        raise InputError(f"env.form is text, but {kind.__name__} has no `step` method")
    return kind


def _schema(name: str, function: Callable[..., Any]) -> dict[str, Any]:
    from transformers import utils  # slow to import

    if inspect.isclass(function):
        raise InputError(f"env.tools: {name} is a class; give it as env.path")
    try:
        return utils.get_json_schema(function)["function"] | {"name": name}
    except Exception as error:
        other = "To send each turn's text to `step`, set env.form=text. " if name == "step" else ""
        raise InputError(
            f"the tool '{name}' needs type hints, and a docstring that has each argument under "
            f"`Args:`. A method that is no tool should start with _. {other}{first_line(error)}"
        ) from None


def _served(server: McpServer, timeout: float) -> list[dict[str, Any]]:
    name = server.name
    with closing(client_of(server, timeout)) as client:
        try:
            found = without_declared(client.schemas(waits_for_server=False))
        except ServerFailed as error:
            raise InputError(f"env.tools: {error}") from None
    for wanted in server.only or ():
        if wanted not in found:
            raise InputError(
                f"the MCP server {name} has no tool '{wanted}'; {suggest(wanted, found)}"
            )
    if not found:
        raise InputError(f"the MCP server {name} has no tools")
    return [found[tool_name] for tool_name in server.only or found]
