"""A run's tokenised data: the training set on disk, and the held-out set in memory."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, TypeVar

from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.core.images import Image, Images
from ray_rlhf.core.records import Chat, Prompt, Tokens, TrainingExample
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.disk_dataset import DiskDataset
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.examples import ExampleEncoder
from ray_rlhf.data.items import Item
from ray_rlhf.data.labels import unpaired
from ray_rlhf.data.prompts import PromptEncoder
from ray_rlhf.data.row_counts import RowCounts, TooLong
from ray_rlhf.data.sources import source_names

T = TypeVar("T")


@dataclass(frozen=True)
class HeldOut:
    prompts: list[Prompt]  # to sample from, where there are rewards
    examples: list[TrainingExample]
    named: dict[str, "HeldOut"] = field(default_factory=dict)  # those of `data.eval_sets`

    def __len__(self) -> int:
        return max(len(self.prompts), len(self.examples)) + sum(map(len, self.named.values()))

    @property
    def longest_prompt(self) -> int:
        sets = self.by_prefix().values()
        return max((len(prompt.ids) for rows in sets for prompt in rows.prompts), default=0)

    def by_prefix(self) -> dict[str, "HeldOut"]:
        """Each set, by what its metrics' names start with."""
        return {"eval/": self} | {f"eval/{name}/": rows for name, rows in self.named.items()}


@dataclass(frozen=True)
class TokenizedData:
    train: DiskDataset[Any]  # of prompts, or for an offline algorithm of training examples
    held_out: HeldOut
    columns: list[str]  # what the rewards can read
    counts: RowCounts
    reward_moments: tuple[float, float] = (0.0, 1.0)  # mean and deviation of scored rows
    set_sizes: list[int] = field(default_factory=list)  # if `data.train` is a list
    notes: list[str] = field(default_factory=list)
    longest_prompt: int = 0  # of those to sample from, in training or in evaluation
    other_columns: dict[int, Any] = field(default_factory=dict)  # by row, if JSON cannot hold them
    has_images: bool = False  # whether a row to train on has one

    def describe(self) -> list[str]:
        counts = f"{len(self.train):,} rows to train on, {len(self.held_out):,} to evaluate on"
        return [counts, *self.notes, *self.counts.lines()]


@dataclass
class _StoredImages:
    """An entry has its images' keys, so the data's fingerprint covers their bytes."""

    by_key: dict[str, Image] = field(default_factory=dict)  # their bytes are on disk

    def entry(self, images: Images) -> list[list[str]]:
        """To add to a row's entry. It is empty for a row of text."""
        self.by_key |= {image.key: image for image in images}
        return [[image.key for image in images]] if images else []

    def __call__(self, keys: Sequence[str] = ()) -> Images:
        return tuple(self.by_key[key] for key in keys)

    def example(self, number: int, entry: Any) -> TrainingExample:
        sequences, reward = entry
        tokens = [
            Tokens(ids, [(start, end) for start, end in spans], images=self(*keys))
            for ids, spans, *keys in sequences
        ]
        return TrainingExample(number, tokens, reward)


@dataclass
class _StoredPrompts:
    """Writes prompts as JSON and reads them back. A column that a row lacks becomes None."""

    all_columns: dict[str, None] = field(default_factory=dict)
    unwritable: dict[int, dict[str, Any]] = field(default_factory=dict)  # dates, bytes, objects
    longest: int = 0
    images: _StoredImages = field(default_factory=_StoredImages)

    def entry(self, number: int, prompt: Prompt) -> Any:
        self.all_columns |= dict.fromkeys(prompt.columns)
        self.longest = max(self.longest, len(prompt.ids))
        more = (
            [prompt.chat, *self.images.entry(prompt.images)] if prompt.chat or prompt.images else []
        )
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(prompt.columns)) == prompt.columns:
                return prompt.content, prompt.ids, prompt.columns, prompt.continued, *more
        self.unwritable[number] = prompt.columns
        return prompt.content, prompt.ids, {}, prompt.continued, *more

    def __call__(self, number: int, entry: Any) -> Prompt:
        content, ids, columns, continued, *more = entry
        chat, *keys = more or [None]
        columns = self.all_columns | self.unwritable.get(number, columns)
        return Prompt(content, ids, columns, continued, chat and Chat(*chat), self.images(*keys))


def tokenize_data(
    config: Config,
    encoder: Encoder,
    train: Iterable[Item],
    held_out: list[Item],
    path: Path,
) -> TokenizedData:
    """The rows to train on are written to `path`."""
    counts, stored, moments = RowCounts(), _StoredPrompts(), (0.0, 1.0)
    sizes: Counter[int] = Counter()  # by data set

    def encoded(encode: Callable[[Item, RowCounts], T]) -> Iterator[tuple[Item, T]]:
        for item, made in _encode_all(encode, _as_examples(config, train), counts):
            sizes[item.source] += 1
            yield item, made
        counts.check(sizes.total(), config.data.max_dropped, "train on")

    dataset: DiskDataset[Any]
    with waiting("Tokenising the rows") as wait:
        if config.online:
            prompts = encoded(PromptEncoder(config, encoder))
            entries = (stored.entry(n, prompt) for n, (_, prompt) in enumerate(prompts))
            dataset = DiskDataset(path, wait.counting(entries), stored)
        else:
            examples = encoded(ExampleEncoder(config, encoder))
            entries = (
                ([(x.ids, x.spans, *stored.images.entry(x.images)) for x in made], item.reward)
                for item, made in examples
            )
            dataset = DiskDataset(path, wait.counting(entries), stored.images.example)
    set_sizes, notes = _mixed_sets(config, sizes, counts)
    if config.algorithm.learns_from == "scores":
        rewards = [example.reward for example in dataset]
        moments = fmean(rewards), pstdev(rewards) or 1.0
    if config.algorithm.learns_from == "labels":
        good = sum(example.reward > 0 for example in dataset)
        notes.append(f"{good:,} rows are labelled true, and {len(dataset) - good:,} false")
    evaluated = tokenize_held_out(config, encoder, held_out, counts, stored.all_columns)
    columns = list(stored.all_columns)
    longest = max(stored.longest, evaluated.longest_prompt)
    if images := len(stored.images.by_key):
        notes.append(f"Images in the rows to train on: {images:,} different")
    more = set_sizes, notes, longest, stored.unwritable, bool(images)
    return TokenizedData(dataset, evaluated, columns, counts, moments, *more)


def tokenize_held_out(
    config: Config,
    encoder: Encoder,
    items: list[Item],
    counts: RowCounts,
    all_columns: dict[str, None],
) -> HeldOut:
    """The rows' column names are added to `all_columns`."""
    numbers, sets = count(-1, -1), {}
    for name in (None, *config.data.eval_sets):
        own = [item for item in items if item.eval_set == name]
        prompts, made = _held_out_set(config, encoder, own, counts, name)
        examples = [TrainingExample(next(numbers), tokens, item.reward) for item, tokens in made]
        sets[name] = prompts, examples
        all_columns |= dict.fromkeys(key for prompt in sets[name][0] for key in prompt.columns)

    def held_out(prompts: list[Prompt], examples: list[TrainingExample]) -> HeldOut:
        filled = [replace(prompt, columns=all_columns | prompt.columns) for prompt in prompts]
        return HeldOut(filled, examples)

    named = {name: held_out(*rows) for name, rows in sets.items() if name}
    return replace(held_out(*sets[None]), named=named)


def _held_out_set(
    config: Config, encoder: Encoder, items: list[Item], counts: RowCounts, name: str | None
) -> tuple[list[Prompt], list[tuple[Item, list[Tokens]]]]:
    """One set's prompts to sample from, and its rows that have responses."""
    # `eval_fraction` draws from the training rows, which show better what share is lost.
    max_dropped = 1 if config.data.eval_fraction and not name else config.data.max_dropped
    purpose = f"evaluate on in data.eval_sets.{name}" if name else "evaluate on"

    def encoded(
        encode: Callable[[Item, RowCounts], T], rows: Iterable[Item]
    ) -> list[tuple[Item, T]]:
        own = RowCounts()
        made = list(_encode_all(encode, rows, own))
        own.check(len(made), max_dropped, purpose)
        counts.add(own)
        return made

    as_example = ExampleEncoder(config, encoder)
    answered = _as_examples(config, (item for item in items if item.replies))
    if config.online:  # it is evaluated on the prompts alone
        examples = list(_encode_all(as_example, answered, RowCounts()))
    else:
        examples = encoded(as_example, answered)
    if "rollout" not in config.roles:
        return [], examples
    asked = encoded(PromptEncoder(config, encoder), (item for item in items if item.prompt != []))
    return [prompt for _, prompt in asked], examples


def _as_examples(config: Config, items: Iterable[Item]) -> Iterable[Item]:
    return unpaired(items) if config.algorithm.learns_from == "labels" else items


def _mixed_sets(
    config: Config, sizes: Counter[int], counts: RowCounts
) -> tuple[list[int], list[str]]:
    """The number of rows in each data set of a list, and a line that describes the mix."""
    if not isinstance(sources := config.data.train, list):
        return [], []
    names = source_names(sources)
    rows = [sizes[number] for number in range(len(names))]
    weights, parts = config.data.weights or rows, []
    for name, size, weight in zip(names, rows, weights, strict=True):
        if weight and not size:
            why = "; ".join(counts.lines()) or "all were held out"
            raise InputError(f"data.train: no row of {name} is left to train on: {why}")
        parts.append(f"{weight / sum(weights):.0%} from {name} ({size:,} rows)")
    return rows, [f"The mix is {', '.join(parts)}"]


def _encode_all(
    encode: Callable[[Item, RowCounts], T], items: Iterable[Item], counts: RowCounts
) -> Iterator[tuple[Item, T]]:
    for item in items:
        try:
            if item.dropped:
                raise Dropped(item.dropped, item.advice)
            made = encode(item, counts)
        except Dropped as reason:
            counts.drop(item, str(reason), reason.advice)
            if isinstance(reason, TooLong):
                counts.too_long.add(item.origin)
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None
        else:
            yield item, made
