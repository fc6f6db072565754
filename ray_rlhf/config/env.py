"""Settings of multi-turn episodes: their tools, their environment and their limits."""

import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    model_validator,
)

from ray_rlhf.config.base import Auto, Count, Positive, Settings, Text
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.user_code import Arguments, CodePath, import_callable, path_of
from ray_rlhf.core.redaction import REFERENCE, scrub

ENV_REWARD = "env"  # the id of the environment's own reward
PYTHON_TOOL = "python"


def _names_tool(name: str) -> str:
    if name != PYTHON_TOOL and not re.fullmatch(r".+:\w+", name):
        raise ValueError(f"should be file.py:function, python, or {{mcp: ...}}, not '{name}'")
    return name


class McpServer(Settings):
    mcp: Annotated[Text, Mark.COMMAND, Mark.SECRET_IN_COMMAND, Effect.CODE]
    """The command that starts an MCP server, or the URL of one that is running."""
    only: list[Text] | None = None
    """The tools to offer. null: all that the server has."""
    env: Annotated[
        dict[str, Annotated[str, Mark.SECRET_IN_COMMAND]], Mark.SECRET_BY_NAME, Mark.UNRECORDED
    ] = Field(default_factory=dict)
    """Environment variables of a command. Of yours it gets only `HOME`, `LOGNAME`, `PATH`, `SHELL`,
    `TERM` and `USER`."""
    headers: Annotated[dict[str, str], Mark.CREDENTIAL, Mark.UNRECORDED] = Field(
        default_factory=dict
    )
    """Headers of each request to a URL, such as `Authorization`."""
    stateless: Annotated[bool, Effect.CODE] = False
    """Whether episodes may share a session, because no call affects a later one. Otherwise each
    episode has its own, and so its own copy of a command."""

    @property
    def is_url(self) -> bool:
        return bool(re.match(r"https?://", self.mcp))

    @property
    def name(self) -> str:
        """For messages: a URL's host, or a command's first two words."""
        if self.is_url:
            return re.split(r"[/?#]", self.mcp)[2].rpartition("@")[2]
        return scrub(" ".join(self.mcp.split()[:2]))

    @model_validator(mode="after")
    def _suits_its_transport(self) -> Self:
        if self.is_url and self.env:
            raise ValueError("env is for a command; send a URL its token in headers")
        if self.headers and not self.is_url and not REFERENCE.match(self.mcp):
            raise ValueError("headers are for a URL; give a command its token in env")
        return self


ToolSource = Annotated[
    Annotated[Text, AfterValidator(_names_tool), Tag("one"), Mark.CODE]
    | Annotated[McpServer, Tag("server")],
    Discriminator(lambda given: "server" if isinstance(given, dict | McpServer) else "one"),
]


def _as_one_line(command: Any) -> Any:
    return shlex.join(map(str, command)) if isinstance(command, list | tuple) else command


def _splits(command: str) -> str:
    shlex.split(command)
    return command


class AgentCommand(Settings):
    command: Annotated[
        Text,
        BeforeValidator(_as_one_line),
        AfterValidator(_splits),
        Mark.COMMAND,
        Mark.SECRET_IN_COMMAND,
        Effect.CODE,
    ]
    """A program and its arguments, as a list or as one line. It reads the row as JSON on its
    standard input, and its last line of output is its reward if a number, else its response."""


AgentSource = Annotated[
    Annotated[CodePath, Tag("one")] | Annotated[AgentCommand, Tag("program")],
    Discriminator(lambda given: "program" if isinstance(given, dict | AgentCommand) else "one"),
]


class EnvSettings(Settings):
    tools: Annotated[list[ToolSource], Mark.CODE] = Field(default_factory=list)
    """Each is `file.py:function`, `python` (sandboxed), or `{mcp: command or URL}`. From Python,
    also a function."""
    path: CodePath | None = None
    """The environment's class, or a function that builds one, as `file.py:name`."""
    agent: AgentSource | None = None
    """An agent with its own loop, which calls the policy through an OpenAI client:
    `file.py:function`, or `{command: [...]}`. From Python, also a function."""
    args: Arguments = Field(default_factory=dict)
    """Keyword arguments for the environment's class, or for the agent's function."""
    form: Literal["auto", "tools", "text"] = "auto"
    """`tools`: its public methods are tools. `text`: each turn goes to its `step`. auto: `text` if
    it has `step` and no `get_reward`."""
    max_turns: Count = 8
    """The most turns of the policy, or calls of an agent. `rollout.max_new_tokens` bounds each."""
    max_tokens: Count | Auto = "auto"
    """The most tokens of an episode, or of each of an agent's sequences, with its prompt. It is
    also limited by the model's context. auto: `data.max_prompt_tokens`, or else the row's prompt
    and at least 1,024; and for each turn `rollout.max_new_tokens` and 512."""
    max_observation_tokens: Count | Auto = "auto"
    """A longer observation loses its middle. auto: a quarter of the episode's limit."""
    timeout: Annotated[Positive, Effect.EVALUATION] = 60.0
    """Seconds allowed for one call, or for an agent's own work between two of its calls."""
    workers: Annotated[Count | Auto, Mark.UNRECORDED] = "auto"
    """The most worker processes of each sampler, and so the most calls, environments, agents
    or MCP sessions at once. auto: 128; 64 for an agent; 32 if each has to start a program."""
    response_template: dict[str, Any] | None = None
    """How to parse tool calls, in the form of transformers' `parse_response`. null: the
    common markups, or the tokenizer's own for any other."""

    _in_memory: dict[str, Callable[..., Any]] = PrivateAttr(default_factory=dict)

    @property
    def in_memory(self) -> dict[str, Callable[..., Any]]:
        """The tools and the class that were given as objects, by the paths that stand for them."""
        return self._in_memory

    def find(self, path: str) -> Any:
        return self._in_memory.get(path) or import_callable(path)

    @property
    def servers(self) -> list[McpServer]:
        return [tool for tool in self.tools if isinstance(tool, McpServer)]

    @property
    def has_state(self) -> bool:
        """Whether an episode keeps one worker process from its start to its end."""
        return bool(self.path) or any(not server.stateless for server in self.servers)

    @property
    def code_paths(self) -> list[str]:
        named = (*self.tools, self.path, self.agent)
        return [path for path in named if isinstance(path, str) and path != PYTHON_TOOL]

    @model_validator(mode="wrap")
    @classmethod
    def _from_objects(cls, raw: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(raw, dict):
            return validate(raw)
        tools = raw.get("tools") or []
        tools = list(tools) if isinstance(tools, list | tuple) else [tools]
        code = [*tools, raw.get("path"), raw.get("agent")]
        *names, path, agent = (path_of(given) if callable(given) else given for given in code)
        named = {"tools": names, "path": path} | ({"agent": agent} if agent else {})
        own = validate(raw | named)
        own._in_memory = {path_of(given): given for given in code if callable(given)}
        return own

    @model_validator(mode="after")
    def _has_something_to_run(self) -> Self:
        if not (self.tools or self.path or self.agent):
            raise ValueError("needs tools, a path or an agent")
        if self.agent and (self.tools or self.path):
            raise ValueError("an agent runs its own tools, so it takes no tools and no path")
        if self.args and not (self.path or isinstance(self.agent, str)):
            raise ValueError("args are for the class in path, or for an agent's function")
        return self
