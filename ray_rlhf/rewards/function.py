"""A Python function as a reward, written for ray-rlhf, trlx or TRL."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection
from functools import cached_property
from types import SimpleNamespace
from typing import Any

from ray_rlhf.config.rewards import FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.errors import InputError
from ray_rlhf.records import Messages, Sample
from ray_rlhf.rewards.base import Batch
from ray_rlhf.rewards.user_code import find_callable, user_errors


def _completion(sample: Sample) -> str | Messages:
    if isinstance(sample.prompt.content, str):
        return sample.response.text
    return [{"role": "assistant", "content": sample.response.text}]


_PER_SAMPLE: dict[str, Callable[[Sample], Any]] = {
    "prompts": lambda sample: sample.prompt.content,
    "responses": lambda sample: sample.response.text,
    "samples": lambda sample: sample.prompt.text + sample.response.text,
    "outputs": lambda sample: sample.response.text,
    "completions": _completion,
    "completion_ids": lambda sample: list(sample.response.ids),
}
_PER_BATCH = ("tokenizer", "trainer_state", "log_metric", "log_extra")


class Function:
    def __init__(self, settings: FunctionReward, config: Config) -> None:
        self.config = config
        self.function: Any = find_callable(settings)
        self.args = settings.args
        if inspect.isclass(self.function):
            with user_errors(settings.id):
                self.function, self.args = self.function(**settings.args), {}
        self.parameters = inspect.signature(self.function).parameters
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())

    @staticmethod
    def check(settings: FunctionReward, config: Config, columns: Collection[str]) -> None:
        function, args = find_callable(settings), settings.args
        offered = [*_PER_SAMPLE, *_PER_BATCH, *columns]
        try:
            if inspect.isclass(function):
                inspect.signature(function).bind(**args)
                if "__call__" not in dir(function):
                    raise TypeError("the class has no __call__ method")
                return  # an instance's arguments are known only once it is built
            signature = inspect.signature(function)
            signature.bind(
                **{name: None for name in offered if name in signature.parameters} | args
            )
        except TypeError as error:
            raise InputError(
                f"the reward '{settings.id}' cannot be called: {error}. "
                f"Beside its `args`, it may ask for {', '.join(offered)}"
            ) from None

    def __call__(self, batch: Batch) -> Any:
        offered: dict[str, Any] = batch.columns
        offered |= {name: [read(s) for s in batch.samples] for name, read in _PER_SAMPLE.items()}
        offered |= {
            "trainer_state": SimpleNamespace(
                global_step=max(batch.step - 1, 0), max_steps=self.config.train.steps
            ),
            "log_metric": lambda name, value: batch.measures[name].append(float(value)),
            # We have no equivalent of TRL's completions table.
            "log_extra": lambda column, values: None,
        }
        if self._wants("tokenizer"):
            offered["tokenizer"] = self._tokenizer
        wanted = {name: value for name, value in offered.items() if self._wants(name)}
        result = self.function(**wanted | self.args)
        if inspect.iscoroutine(result):
            pending = asyncio.run_coroutine_threadsafe(result, self._loop)
            try:
                return pending.result()
            finally:
                pending.cancel()
        return result

    def _wants(self, name: str) -> bool:
        return self.takes_all or name in self.parameters

    @cached_property
    def _tokenizer(self) -> Any:
        from ray_rlhf.models.tokenizer import load_tokenizer  # most functions need no torch

        return load_tokenizer(self.config.model)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, so a client opened in the first still works in the next."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop
