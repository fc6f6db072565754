"""Running the user's agent for one episode, in a worker process that is used only once."""

import inspect
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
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
_PROMPT = {"prompt", "messages"}  # all that a row has if it has no columns


class Access(NamedTuple):
    """How an episode reaches the policy. An agent function gets those that it names."""

    base_url: str
    api_key: str
    model: str

    def variables(self) -> dict[str, str]:
        """They point OpenAI's clients at the policy, past any proxy, and send OpenAI no traces."""
        unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        unproxied = ",".join(filter(None, [unproxied, "127.0.0.1"]))
        return dict(
            OPENAI_BASE_URL=self.base_url,
            OPENAI_API_BASE=self.base_url,  # LangChain and LiteLLM read this one first
            OPENAI_API_KEY=self.api_key,
            OPENAI_DEFAULT_MODEL=self.model,  # the Agents SDK's own comes with settings for it
            OPENAI_AGENTS_DISABLE_TRACING="1",
            NO_PROXY=unproxied,
            no_proxy=unproxied,
        )


_NO_EPISODE = Access("http://127.0.0.1:9/v1", "no-episode", MODEL)  # nothing listens there
_PRELOADED = frozenset(sys.modules)  # in the fork server, none of these is the agent's


@contextmanager
def away_from_openai() -> Iterator[None]:
    """For importing an agent's code, which may build a client and even call it.

    Afterwards `${env:OPENAI_API_KEY}` is the user's own key again.
    """
    variables = _NO_EPISODE.variables()
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


class Agent:
    """Built in the fork server, so that the libraries which the agent imports are loaded once."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings, self.function = settings, None
        if isinstance(settings.agent, str):
            with away_from_openai():
                self.function = settings.find(settings.agent)
            self.modules = _own_modules(settings.agent)
            try:
                inspect.signature(self.function).bind_partial(**settings.args)
            except TypeError as error:
                raise InputError(f"env.args: {settings.agent.rpartition(':')[2]} {error}") from None

    def prepare(self, row: dict[str, Any], access: Access) -> Callable[[], Any]:
        """A function that plays the episode. It may return a coroutine."""
        os.environ.update(access.variables())
        if isinstance(self.settings.agent, AgentCommand):
            return partial(_run_command, self.settings.agent.command, row)
        assert self.function
        names = inspect.signature(self.function).parameters
        named = {name: value for name, value in access._asdict().items() if name in names}
        function = self.function if {"base_url", "api_key"} <= named.keys() else self._reimported()
        arguments = forms.accepted(function, row) | named | self.settings.args
        if row.keys() == _PROMPT and not _PROMPT & names.keys():  # as `generate` gives it
            for first in list(names.values())[:1]:
                if first.kind is first.POSITIONAL_OR_KEYWORD and first.default is first.empty:
                    arguments.setdefault(first.name, row["prompt"])
        return partial(function, **arguments)

    def _reimported(self) -> Callable[..., Any]:
        """A client that the user's modules build on import then has this episode's key."""
        sent = cloudpickle.dumps(self.settings)  # a module's function goes by its name
        user_modules.unload(self.modules)
        return cloudpickle.loads(sent).find(self.settings.agent)


def _own_modules(path: str) -> list[str]:
    """The loaded modules that are no library's, and the agent's package even if it is installed."""
    package = user_modules.module_name(path.rpartition(":")[0]).partition(".")[0]
    return [
        name
        for name, module in sys.modules.copy().items()
        if name not in _PRELOADED
        and (file := Path(getattr(module, "__dict__", {}).get("__file__") or "")).suffix == ".py"
        and (name.partition(".")[0] == package or not user_modules.is_library(file))
    ]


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
