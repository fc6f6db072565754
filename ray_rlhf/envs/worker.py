"""A worker process: it runs the user's tools and environment, one call at a time."""

import asyncio
import faulthandler
import inspect
import random
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from ray_rlhf.config.env import PYTHON_TOOL, EnvSettings
from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.config.secrets import expanded
from ray_rlhf.config.user_code import user_traceback
from ray_rlhf.core import notices
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import Messages
from ray_rlhf.core.redaction import scrub, without_declared
from ray_rlhf.envs import forms
from ray_rlhf.envs.agent import Access, Agent, read_result
from ray_rlhf.envs.images import for_agent
from ray_rlhf.envs.mcp import ServerFailed, client_of
from ray_rlhf.envs.python_tool import PythonTool
from ray_rlhf.envs.snapshots import snapshot

UNTIMED = "untimed"  # sent before a reply, if the call goes on to something that keeps its own time
DUMP_STACK = signal.SIGUSR2


class WorkerReply(NamedTuple):
    failure: str | None  # its kind, and then the value is its message
    value: Any
    notices: list[str]


class Runtime:
    """Built once in the fork server, which imports the user's code. Each worker has a copy."""

    def __init__(self, settings: EnvSettings, sandbox: SandboxSettings) -> None:
        self.settings, self.tools = expanded(settings, "env"), dict[str, Callable[..., Any]]()
        for tool in settings.tools:
            if tool == PYTHON_TOOL:
                self.tools[PYTHON_TOOL] = PythonTool(sandbox).python
            elif isinstance(tool, str):
                self.tools[tool.rpartition(":")[2]] = settings.find(tool)
        self.clients = [client_of(server, settings.timeout) for server in self.settings.servers]
        self.build = settings.path and settings.find(settings.path)
        self.environment: Any = None
        self.agent = Agent(self.settings) if settings.agent else None

    def serve(self, connection: Connection, stack_file: int) -> None:
        """Answer each (method, arguments) with a `WorkerReply`, until the pipe closes.

        A crash, or the signal `DUMP_STACK`, leaves the stack in `stack_file`.
        """
        faulthandler.enable(stack_file, all_threads=False)
        faulthandler.register(DUMP_STACK, stack_file)
        self.connection = connection
        with asyncio.Runner() as self.loop, suppress(EOFError, OSError):
            while True:
                method, arguments = connection.recv()
                try:
                    failure, value = None, getattr(self, method)(*arguments)
                except ServerFailed as error:
                    failure, value = error.kind, scrub(str(error))
                except BaseException as error:
                    failure, value = "raised", user_traceback(error)
                if failure:  # this process is about to be killed
                    self.end_sessions(shared_too=True)
                connection.send(WorkerReply(failure, value, notices.take()))
        for client in self.clients:
            client.close()

    def end_sessions(self, shared_too: bool = False) -> None:
        for client in self.clients:
            if client.session and (shared_too or not client.server.stateless):
                self.connection.send(UNTIMED)
                client.close()

    def reset(
        self, row: dict[str, Any], messages: Messages, seed: tuple[int, ...]
    ) -> tuple[forms.Observation, bool]:
        """The opening observation, and whether the environment takes text."""
        assert self.build
        if self.environment is None or forms.is_skyrl(self.environment):
            extras = {"extras": row} if forms.is_skyrl(self.build) else {}
            _seed(seed)
            self.environment = self.build(**forms.accepted(self.build, extras) | self.settings.args)
        own, kind = self.environment, type(self.environment)
        self.tools |= {name: getattr(own, name) for name in forms.tool_methods(kind, self.settings)}
        _seed(seed)
        if forms.is_skyrl(kind):
            opening = self._run(own.init, messages)
        else:
            opening = self._run(own.reset, **forms.accepted(own.reset, row))
        return without_declared(forms.read_reset(opening)), forms.takes_text(kind, self.settings)

    def call(self, name: str, arguments: dict[str, Any], seed: tuple[int, ...]) -> tuple[str, bool]:
        """The tool's result or its exception, and whether it was the exception."""
        if not self.build:
            _seed(seed)
        try:
            text, raised = forms.as_text(self._run(self._tool(name), **arguments)), False
        except (Exception, SystemExit) as error:
            text, raised = forms.as_text(f"Error: {type(error).__name__}: {error}"), True
        return without_declared(text), raised

    def step(self, text: str) -> forms.Step:
        step = forms.read_step(self._run(self.environment.step, text))
        return step._replace(observation=without_declared(step.observation))

    def finish(self, with_state: bool) -> tuple[float | None, dict[str, Any] | None]:
        """`get_reward`'s value, and the attributes. A closed environment is not reused."""
        own = self.environment
        reward = self._run(own.get_reward) if hasattr(own, "get_reward") else None
        found = forms.read_reward(reward), snapshot(own) if with_state else None
        if forms.closes(type(own)):
            self.environment = None
            self._run(own.close)
        return found

    def play(
        self, row: dict[str, Any], images: Images, access: Access, seed: tuple[int, ...]
    ) -> Any:
        """The agent's result."""
        assert self.agent
        if images:
            row = row | {name: for_agent(row[name], images) for name in ("prompt", "messages")}
        episode = self.agent.prepare(row, access)
        _seed(seed)
        return without_declared(read_result(self._run(episode)))

    def _tool(self, name: str) -> Callable[..., Any]:
        if name in self.tools:
            return self.tools[name]
        self.connection.send(UNTIMED)
        for client in self.clients:
            if client.offers(name):
                return partial(client.call, name)
        raise ServerFailed("service", f"no MCP server has the tool '{name}' any more")

    def _run(self, function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
        result = function(*positional, **named)
        return self.loop.run(result) if inspect.iscoroutine(result) else result


def _seed(seed: tuple[int, ...]) -> None:
    random.seed(repr(tuple(map(int, seed))))
    np.random.seed(random.getrandbits(32))
