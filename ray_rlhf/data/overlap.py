"""Which rows have the same prompt, and so may not be both trained on and held out."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.data.items import Item, as_messages, with_system_prompt
from ray_rlhf.data.plain_text import before_last_answer, is_conversation
from ray_rlhf.data.shuffling import draw_order
from ray_rlhf.text.conversation import is_supervised


class PromptKeys:
    """A hash of what a row asks: its prompt as messages, and its tools.

    Where the prompt does not tell problems apart, the other columns count too. That is so for an
    empty prompt, and for one that is only an instruction. Raw text is known by its text, and a
    templated conversation by all that comes before its last answer.
    """

    def __init__(self, config: Config, training_sets: Iterable[Iterable[Item]]) -> None:
        self.system = config.data.system_prompt
        find = self._few_prompts if config.has_environment else self._constant_prompt
        self.instructions = {key for items in training_sets for key in find(items)}

    def __call__(self, item: Item) -> list[bytes]:
        """The keys of the earlier prompts that a conversation trains on, and last the row's own."""
        *earlier, own = self._prompts(item)
        if item.raw:
            text = item.replies[0][0]["content"].strip()
            return [_digest(text) if own in self.instructions else own]
        if not item.has_prompt or own in self.instructions:
            return [_with_columns(own, item)]
        return [*earlier, own]

    def _prompts(self, item: Item) -> Iterator[bytes]:
        if item.raw:
            text = item.replies[0][0]["content"]
            yield _digest((before_last_answer(text) if is_conversation(text) else text).strip())
            return
        key = _digest(item.template_arguments.get("tools"))
        for turn in with_system_prompt(self.system, as_messages(item.prompt)):
            if item.supervises_prompt and is_supervised(turn):
                yield key
            calls = [call["function"] for call in turn.get("tool_calls", ())]
            key = _digest([key.hex(), turn["role"], turn["content"].strip(), repr(calls)])
        yield key

    def _constant_prompt(self, items: Iterable[Item]) -> list[bytes]:
        """The prompt that all of a data set's rows have, if there is one."""
        seen: Counter[bytes] = Counter()
        for item in items:
            *_, own = self._prompts(item)
            seen[own] += 1
            if len(seen) > 1:
                return []
        return [key for key, count in seen.items() if count > 1]

    def _few_prompts(self, items: Iterable[Item]) -> set[bytes]:
        """A data set's prompts, if they are too few to be its problems.

        An environment may make each problem from another column, such as a seed.
        """
        prompts, rows = set(), set()
        for item in items:
            *_, own = self._prompts(item)
            prompts.add(own)
            rows.add(_with_columns(own, item))
        return prompts if len(prompts) == 1 or len(rows) > 2 * len(prompts) else set()


class HeldOutPrompts:
    """The prompts of all held-out rows, whether or not `eval.max_rows` lets them be evaluated."""

    def __init__(self, keys: PromptKeys) -> None:
        self.keys = keys
        self.own: set[bytes] = set()
        self.earlier: set[bytes] = set()

    def add(self, item: Item) -> None:
        *earlier, own = self._keys(item)
        self.own.add(own)
        self.earlier.update(earlier)

    def __contains__(self, item: Item) -> bool:
        """Two conversations that only open alike, as with a greeting, do not overlap."""
        if not self.own:
            return False
        keys = self._keys(item)
        return keys[-1] in self.earlier or not self.own.isdisjoint(keys)

    def _keys(self, item: Item) -> list[bytes]:
        keys = self.keys(item)
        return keys if item.replies else keys[-1:]  # a prompt to sample from is only context


def held_out_rows(keys: list[list[bytes]], fraction: float, seed: int) -> set[int]:
    """The numbers of about `fraction` of the rows, with all of a prompt's rows or none of them.

    A conversation goes with the row whose prompt it continues. Each prompt is equally likely.
    """
    prompts = {row[-1] for row in keys}
    groups = [next(key for key in row if key in prompts) for row in keys]
    sizes, count = Counter(groups), len(keys)
    if len(sizes) < 2:
        raise InputError("data.eval_fraction needs at least two rows with different prompts")
    first_rows = {group: number for number, group in reversed(list(enumerate(groups)))}
    order = [groups[n] for n in draw_order(count, seed) if first_rows[groups[n]] == n]
    wanted, taken, held = min(max(round(fraction * count), 1), count - 1), 0, set()
    for group in order:
        total = taken + sizes[group]
        if abs(total - wanted) < abs(taken - wanted) and total < count:
            taken = total
            held.add(group)
    held = held or {min(order, key=sizes.__getitem__)}
    return {number for number, group in enumerate(groups) if group in held}


def _with_columns(prompt: bytes, item: Item) -> bytes:
    columns = {
        str(name).strip().lower(): str(value)
        for name, value in item.columns.items()
        if value is not None and name not in ("prompt", "data_source")
    }
    return _digest([prompt.hex(), columns])


def _digest(value: Any) -> bytes:
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
