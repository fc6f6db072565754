"""Tokenising the prompts and rows that a user's own loop brings."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from ray_rlhf.config.algorithms import GRPOSettings, SFTSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.core import notices
from ray_rlhf.core.errors import Dropped, InputError
from ray_rlhf.core.fingerprint import fingerprint
from ray_rlhf.core.records import Prompt, TrainingExample
from ray_rlhf.data.encoding import Encoder
from ray_rlhf.data.examples import ExampleEncoder
from ray_rlhf.data.items import Item
from ray_rlhf.data.labels import unpaired
from ray_rlhf.data.prompts import PromptEncoder
from ray_rlhf.data.row_counts import RowCounts
from ray_rlhf.data.rows import given_rows, is_blank_row
from ray_rlhf.data.split import given_items
from ray_rlhf.models.loading.base import Base, base_skeleton
from ray_rlhf.planning.plan import encoder_of
from ray_rlhf.planning.special_tokens import check_embedded

T = TypeVar("T")
_FIRST_NUMBER = 2**62  # above those of the run's own examples


class RowEncoder:
    """Reads rows as the run's data is read. None is left out: a row that cannot be used raises."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @cached_property
    def base(self) -> Base:
        return base_skeleton(self.config.model, self.config.classifies)

    @cached_property
    def encoder(self) -> Encoder:
        return encoder_of(self.base, self.config)

    def prompts(self, rows: list[Any]) -> list[Prompt]:
        """A column that some rows lack is None in those."""
        if all(isinstance(row, Prompt) for row in rows):
            return rows
        config = self.config if self.config.online else self._as(GRPOSettings())
        items = _items(config, rows, "prompts")
        prompts = _encoded(PromptEncoder(config, self.encoder), items)
        check_embedded(self.base, prompts)
        columns = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        return [replace(prompt, columns=columns | prompt.columns) for prompt in prompts]

    def examples(self, rows: list[Any]) -> list[TrainingExample]:
        """For the run's offline algorithm."""
        return self._examples(self.config, rows)

    def responses(self, rows: list[Any]) -> list[TrainingExample]:
        """Rows in any format of SFT, whatever the run's algorithm is."""
        is_sft = isinstance(self.config.algorithm, SFTSettings)
        examples = self._examples(self.config if is_sft else self._as(SFTSettings()), rows)
        if len(examples) != len(rows):
            raise InputError("a row of plain text is too long for one sequence; split it")
        return examples

    def _examples(self, config: Config, rows: list[Any]) -> list[TrainingExample]:
        """An example is numbered by its tokens, as the reference's log-probs are cached by that."""
        if all(isinstance(row, TrainingExample) for row in rows):
            return rows
        found = _items(config, rows, "rows")
        items = list(unpaired(found) if config.algorithm.learns_from == "labels" else found)
        encoded = _encoded(ExampleEncoder(config, self.encoder), items)
        examples = []
        for item, sequences in zip(items, encoded, strict=True):
            number = _FIRST_NUMBER + int(fingerprint([repr(sequences).encode()])[:15], 16)
            examples.append(TrainingExample(number, sequences, item.reward))
        check_embedded(self.base, examples)
        return examples

    def _as(self, algorithm: GRPOSettings | SFTSettings) -> Config:
        """The settings for rows of another kind than the run's own."""
        data = self.config.data.model_copy(update={"format": "auto"})
        return self.config.model_copy(update={"algorithm": algorithm, "data": data})


def _items(config: Config, rows: list[Any], name: str) -> list[Item]:
    """A file's blank rows are skipped, but here that would misalign the user's lists."""
    for row in filter(is_blank_row, given_rows(rows, name).read()):
        raise InputError(f"{row.origin}: the row is empty")
    return list(given_items(config, rows, name))


def _encoded(encode: Callable[[Item, RowCounts], T], items: list[Item]) -> list[T]:
    counts, made = RowCounts(), []
    for item in items:
        try:
            if item.dropped:
                raise Dropped(item.dropped, item.advice)
            made.append(encode(item, counts))
        except Dropped as error:
            raise InputError(f"{item.origin}: {error}; {error.advice}".rstrip("; ")) from None
        except InputError as error:
            raise InputError(f"{item.origin}: {error}") from None
    for reason in counts.shortened:
        notices.post(f"Some rows are shortened, as {reason}")
    return made
