"""A run's data as tokens: a spool to train on, and what is held out."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any, TypeVar

from ray_rlhf.config.settings import Config
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.items import Item
from ray_rlhf.data.lessons import LessonMaker
from ray_rlhf.data.prompts import PromptMaker
from ray_rlhf.data.spool import Spool
from ray_rlhf.data.tally import Dropped, Tally
from ray_rlhf.errors import InputError
from ray_rlhf.records import Lesson, Prompt, Tokens

T = TypeVar("T")


@dataclass(frozen=True)
class HeldOut:
    prompts: list[Prompt]  # to sample from, where there are rewards
    lessons: list[Lesson]

    def __len__(self) -> int:
        return max(len(self.prompts), len(self.lessons))


@dataclass(frozen=True)
class Sets:
    train: Spool[Any]  # of prompts, or for an offline method of lessons
    held_out: HeldOut
    columns: list[str]  # what the rewards can read
    tally: Tally
    reward_moments: tuple[float, float] = (0.0, 1.0)  # mean and deviation of scored rows

    def describe(self) -> list[str]:
        counts = f"{len(self.train):,} rows to train on, {len(self.held_out):,} to evaluate on"
        return [counts, *self.tally.lines()]


@dataclass
class _StoredPrompts:
    """A reward may read any column, so a row that lacks one has None there."""

    blank: dict[str, None] = field(default_factory=dict)
    unwritable: dict[int, dict[str, Any]] = field(default_factory=dict)  # dates, bytes, objects

    def entry(self, number: int, prompt: Prompt) -> Any:
        self.blank |= dict.fromkeys(prompt.columns)
        with suppress(TypeError, ValueError):
            if json.loads(json.dumps(prompt.columns)) == prompt.columns:
                return prompt.content, prompt.ids, prompt.columns, prompt.continued
        self.unwritable[number] = prompt.columns
        return prompt.content, prompt.ids, {}, prompt.continued

    def __call__(self, number: int, entry: Any) -> Prompt:
        content, ids, columns, continued = entry
        return Prompt(content, ids, self.blank | self.unwritable.get(number, columns), continued)


def encode_sets(
    config: Config,
    encoder: Encoder,
    train: Iterable[Item],
    held_out: list[Item],
    path: Path,
) -> Sets:
    """The rows to train on are written to `path`."""
    tally, stored, moments = Tally(), _StoredPrompts(), (0.0, 1.0)
    spool: Spool[Any]
    if config.online:
        prompts = _made(PromptMaker(config, encoder), train, tally, "train")
        spool = Spool(path, (stored.entry(n, one) for n, (_, one) in enumerate(prompts)), stored)
    else:
        lessons = _made(LessonMaker(config, encoder), train, tally, "train")
        entries = (([(one.ids, one.spans) for one in made], item.reward) for item, made in lessons)
        spool = Spool(path, entries, _lesson)
    if config.algorithm.learns_from == "scores":
        rewards = [lesson.reward for lesson in spool]
        moments = fmean(rewards), pstdev(rewards) or 1.0
    evaluated = encode_held_out(config, encoder, held_out, tally, stored.blank)
    return Sets(spool, evaluated, list(stored.blank), tally, moments)


def encode_held_out(
    config: Config,
    encoder: Encoder,
    items: list[Item],
    tally: Tally,
    blank: dict[str, None],
) -> HeldOut:
    """`blank` gains the columns that these rows have."""
    prompts: list[Prompt] = []
    answered = [item for item in items if item.replies]
    made = _made(LessonMaker(config, encoder), answered, tally, "evaluate")
    lessons = [Lesson(-n, sequences, item.reward) for n, (item, sequences) in enumerate(made, 1)]
    if "rollout" in config.roles:
        asked = [item for item in items if item.prompt != []]
        maker = PromptMaker(config, encoder)
        prompts = [one for _, one in _made(maker, asked, Tally() if lessons else tally, "evaluate")]
        blank |= dict.fromkeys(name for prompt in prompts for name in prompt.columns)
    return HeldOut([replace(one, columns=blank | one.columns) for one in prompts], lessons)


def _made(
    make: Callable[[Item, Tally], T], items: Iterable[Item], tally: Tally, purpose: str
) -> Iterator[tuple[Item, T]]:
    seen = kept = 0
    for item in items:
        seen += 1
        try:
            made = make(item, tally)
        except Dropped as reason:
            tally.drop(item, str(reason))
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None
        else:
            kept += 1
            yield item, made
    if seen and not kept:
        raise InputError(f"no row is left to {purpose} on: {'; '.join(tally.lines())}")


def _lesson(number: int, entry: Any) -> Lesson:
    sequences, reward = entry
    tokens = [Tokens(ids, [(start, end) for start, end in spans]) for ids, spans in sequences]
    return Lesson(number, tokens, reward)
