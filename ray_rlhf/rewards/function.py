"""A Python function as a reward, written for ray-rlhf, TRL, trlx or verl."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from numbers import Real
from types import SimpleNamespace
from typing import Any

from ray_rlhf.config.rewards import FunctionReward
from ray_rlhf.config.settings import Config
from ray_rlhf.config.user_code import user_errors
from ray_rlhf.core.errors import InputError, RewardError
from ray_rlhf.core.images import Image
from ray_rlhf.core.records import Messages, Sample
from ray_rlhf.data.cells import Cells
from ray_rlhf.data.files import SourceRow
from ray_rlhf.envs.schemas import environment_class
from ray_rlhf.envs.snapshots import restore
from ray_rlhf.rewards.base import Batch
from ray_rlhf.text.replies import parse_reply


def _completion(sample: Sample) -> str | Messages:
    if sample.response.episode:
        return sample.response.episode.messages
    if isinstance(sample.prompt.content, str):
        return sample.response.text
    return [{"role": "assistant", "content": sample.response.text}]


_PER_SAMPLE: dict[str, Callable[[Sample], Any]] = {
    "prompts": lambda sample: sample.prompt.content,
    "responses": lambda sample: sample.response.text,
    "samples": lambda sample: sample.prompt.text + sample.response.text,
    "outputs": lambda sample: sample.response.text,
    "completions": _completion,
    "raw_responses": lambda sample: sample.response.raw_text,
    "completion_ids": lambda sample: list(sample.response.ids),
}
_RESPONSES = frozenset(["responses", "completions", "outputs"])  # ours, TRL's and trlx's name
_OTHERS = ("response_messages", "tokenizer", "trainer_state", "log_metric", "log_extra")
_IMAGES = ("images", "image")  # decoded only for a function that names one


# verl's functions take one sample at a time under these names, or a batch under their plurals.
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


class Function:
    """Calls the user's function with the arguments that it names."""

    def __init__(self, settings: FunctionReward, config: Config) -> None:
        self.config = config
        function: Any = settings.find()
        is_class = inspect.isclass(function)
        with user_errors(f"the reward '{settings.id}'", RewardError):
            function = function(**settings.args) if is_class else function
        self._use(function, {} if is_class else settings.args)

    def _use(self, function: Callable[..., Any], args: dict[str, Any]) -> None:
        self.function, self.args = function, args
        self.parameters = inspect.signature(function).parameters
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in self.parameters.values())

    @staticmethod
    def check(settings: FunctionReward, config: Config, columns: Collection[str]) -> None:
        function, args = settings.find(), settings.args
        of_episodes = ["environments"] if config.env and config.env.path else []
        offered = [*_PER_SAMPLE, *_OTHERS, *_IMAGES, *of_episodes, *columns]
        try:
            if inspect.isclass(function):
                inspect.signature(function).bind(**args)
                if "__call__" not in dir(function):
                    raise TypeError("the class has no __call__ method")
                return  # what it builds is known only once it is called
            signature = inspect.signature(function)
            if (suffix := _verl_suffix(signature.parameters)) is not None:
                gold = not {"ground_truth", "answer"}.isdisjoint(columns)
                offered = [name + suffix for name in _VERL if gold or name != "ground_truth"]
                offered += _IMAGES
            signature.bind(
                **{name: None for name in offered if name in signature.parameters} | args
            )
        except TypeError as error:
            raise InputError(
                f"the reward '{settings.id}' cannot be called: {error}. "
                f"Beside its `args`, it may ask for {', '.join(offered)}"
            ) from None

    def __call__(self, batch: Batch) -> Any:
        if (suffix := _verl_suffix(self.parameters)) is not None:
            return self._call_as_verl(batch, suffix)
        offered: dict[str, Any] = batch.columns
        # A function that has the responses under one name means the data's column by another.
        has_responses = any(name in self.parameters for name in _RESPONSES - offered.keys())
        of_data = offered.keys() & {*_RESPONSES, "samples"} if has_responses else set()
        offered |= {
            name: [read(sample) for sample in batch.samples]
            for name, read in _PER_SAMPLE.items()
            if self._wants(name) and name not in of_data
        }
        offered |= {
            "trainer_state": SimpleNamespace(
                global_step=max(batch.step - 1, 0), max_steps=self.config.train.steps
            ),
            "log_metric": lambda name, value: batch.measures[name].append(float(value)),
            "log_extra": lambda column, values: None,  # we have no table of completions
        }
        offered |= self._images(batch)
        if self._wants("response_messages"):
            offered["response_messages"] = list(map(self._message, batch.samples))
        if self._wants("tokenizer"):
            offered["tokenizer"] = self._tokenizer
        if self.config.env and self.config.env.path and self._wants("environments"):
            episodes = [sample.response.episode for sample in batch.samples]
            states = [episode.state if episode else None for episode in episodes]
            offered["environments"] = [restore(self._environment_class, state) for state in states]
        result = self._call(offered)
        if callable(result):  # the function was a factory, as TRL's `get_...` ones are
            self._use(result, {})
            return self(batch)
        return result

    def _call_as_verl(self, batch: Batch, suffix: str) -> Any:
        rows = []
        for sample in batch.samples:
            row = sample.prompt.columns
            gold = row["ground_truth"] if "ground_truth" in row else row.get("answer")
            values = row.get("data_source"), sample.response.text, gold, row.get("extra_info") or {}
            rows.append(dict(zip(_VERL, values, strict=True)))
        images = self._images(batch)
        if suffix:
            columns = {name + suffix: [row[name] for row in rows] for name in _VERL}
            results = self._call(columns | images)
        else:
            results = [
                self._call(row | {name: column[at] for name, column in images.items()})
                for at, row in enumerate(rows)
            ]
        for figures in (result for result in results if isinstance(result, Mapping)):
            for name, value in figures.items():
                if name != "score" and isinstance(value, Real):
                    batch.measures[name].append(float(value))
        return [
            result.get("score", result) if isinstance(result, Mapping) else result
            for result in results
        ]

    def _images(self, batch: Batch) -> dict[str, list[Any]]:
        """PIL images: a list for each sample in `images`, and the first or None in `image`."""
        if not (names := [name for name in _IMAGES if name in self.parameters]):
            return {}
        if not any(batch.images):  # a column of that name, such as a container's, stays itself
            names = [name for name in names if not any(batch.columns.get(name, ()))]
        pictures = batch.converted_images(Image.open)
        found: dict[str, list[Any]] = {"images": pictures}
        found["image"] = [own[0] if own else None for own in pictures]
        return {name: found[name] for name in names}

    def _call(self, offered: dict[str, Any]) -> Any:
        wanted = {name: value for name, value in offered.items() if self._wants(name)}
        result = self.function(**wanted | self.args)
        if inspect.iscoroutine(result):
            pending = asyncio.run_coroutine_threadsafe(result, self._loop)
            try:
                return pending.result()
            finally:
                pending.cancel()
        return result

    def _message(self, sample: Sample) -> dict[str, Any]:
        """The last turn, read as an episode's is. The row's `tools` give the arguments' types."""
        if episode := sample.response.episode:
            return [turn for turn in episode.messages if turn["role"] == "assistant"][-1]
        cells = Cells(SourceRow("a row", sample.prompt.columns), {})
        if tools := cells.template_arguments().get("tools"):
            return self._parser.parse(sample.response, sample.prompt.ids, tools).message
        return parse_reply(sample.response, []).message

    def _wants(self, name: str) -> bool:
        return self.takes_all or name in self.parameters

    @cached_property
    def _tokenizer(self) -> Any:
        from ray_rlhf.text.tokenizer import load_tokenizer  # most functions need no torch

        return load_tokenizer(self.config.model)

    @cached_property
    def _parser(self) -> Any:
        from ray_rlhf.envs.replies import ReplyParser  # as above

        return ReplyParser(self.config.env, self.config.data, self._tokenizer)

    @cached_property
    def _environment_class(self) -> Any:
        return self.config.env and environment_class(self.config.env)

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One loop for all calls, so a client opened in the first still works in the next."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop


def _verl_suffix(parameters: Collection[str]) -> str | None:
    """None for any other function, "" for one of verl's, and "s" for one that takes a batch."""
    return next((suffix for suffix in ("", "s") if f"solution_str{suffix}" in parameters), None)
