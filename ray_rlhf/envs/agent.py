"""Running the user's agent for one episode, in a worker process that is used only once."""

import inspect
import json
import os
import shlex
import subprocess
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import cloudpickle

from ray_rlhf.config import user_modules
from ray_rlhf.config.env import AgentCommand, EnvSettings
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import OBSERVATION
from ray_rlhf.envs import forms

MODEL = "policy"  # any other name is taken too, as an agent's code may have its own
_STDERR_BYTES = 2000  # of a command that fails, for the message


class Access(NamedTuple):
    """How an episode reaches the policy. An agent function gets those that it names."""

    base_url: str
    api_key: str
    model: str

    def export(self) -> None:
        """Point OpenAI's clients at the policy, past any proxy. Traces would go to OpenAI."""
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        unproxied = ",".join(filter(None, [unproxied, "127.0.0.1"]))
        os.environ.update(
            OPENAI_BASE_URL=self.base_url,
            OPENAI_API_BASE=self.base_url,  # LangChain and LiteLLM read this one first
            OPENAI_API_KEY=self.api_key,
            OPENAI_DEFAULT_MODEL=self.model,  # the Agents SDK's own comes with settings for it
            OPENAI_AGENTS_DISABLE_TRACING="1",
            NO_PROXY=unproxied,
            no_proxy=unproxied,
        )


_NO_EPISODE = Access("http://127.0.0.1:9/v1", "no-episode", MODEL)  # nothing listens there


class Agent:
    """Built in the fork server, so that the libraries which the agent imports are loaded once."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings, self.function = settings, None
        if isinstance(settings.agent, str):
            self.function = settings.find(settings.agent)
            try:
                inspect.signature(self.function).bind_partial(**settings.args)
            except TypeError as error:
                raise InputError(f"env.args: {settings.agent.rpartition(':')[2]} {error}") from None

    @staticmethod
    def isolate() -> None:
        """Before the user's code is imported: it may build a client, and must not reach OpenAI."""
        _NO_EPISODE.export()

    def prepare(self, row: dict[str, Any], access: Access) -> Callable[[], Any]:
        """A function that plays the episode. It may return a coroutine."""
        access.export()
        if isinstance(self.settings.agent, AgentCommand):
            return partial(_run_command, self.settings.agent.command, row)
        assert self.function
        names = inspect.signature(self.function).parameters
        named = {name: value for name, value in access._asdict().items() if name in names}
        function = self.function if {"base_url", "api_key"} <= named.keys() else self._reimported()
        return partial(function, **forms.accepted(function, row) | named | self.settings.args)

    def _reimported(self) -> Callable[..., Any]:
        """A client that the user's modules build on import then has this episode's key."""
        sent = cloudpickle.dumps(self.settings)  # a module's function goes by its name
        user_modules.unload()
        return cloudpickle.loads(sent).find(self.settings.agent)


def read_result(returned: Any) -> float | str | None:
    if isinstance(returned, str):
        return forms.as_text(returned)
    try:
        return forms.read_reward(returned)
    except TypeError:
        raise TypeError(
            f"an agent should return text, a finite number or None, not {returned!r:.80}"
        ) from None


def _run_command(command: str, row: dict[str, Any]) -> float | str | None:
    """Its output goes to files, so a process that it leaves behind cannot hold the episode up."""
    with TemporaryFile() as output, TemporaryFile() as errors:
        line = json.dumps(row, default=str).encode() + b"\n"
        done = subprocess.run(shlex.split(command), input=line, stdout=output, stderr=errors)
        if done.returncode:
            raise RuntimeError(
                f"its command exited with {done.returncode}\n{_tail(errors, _STDERR_BYTES)}"
            )
        last = _tail(output, OBSERVATION.most).rpartition("\n")[2].strip()
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(last), int | float | str):
            return value
    return last or None


def _tail(file: IO[bytes], size: int) -> str:
    file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
    return file.read(size).decode(errors="replace").rstrip()
