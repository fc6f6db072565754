"""Checking a run's rows, and splitting them into training and held-out ones, before tokenising."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter

from ray_rlhf.config.data import Sources
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.formats import lacks_prompt
from ray_rlhf.data.items import Item
from ray_rlhf.data.overlap import HeldOutPrompts, PromptKeys, held_out_rows
from ray_rlhf.data.plain_text import chunks, without_overlap
from ray_rlhf.data.rows import EVAL_SPLITS, TRAIN_SPLITS, InMemory, given_rows
from ray_rlhf.data.shuffling import drawn
from ray_rlhf.data.sources import Source, all_rows, open_sources

_ALSO_HELD_OUT = "the prompt is also held out (data.eval_fraction splits one source in two)"
_SEED_ROWS = 1000  # for an environment that makes its own problems


@dataclass(frozen=True)
class Split:
    train: Callable[[], Iterator[Item]]  # read afresh at each call; some may be `dropped`
    eval: list[Item]  # with those of `data.eval_sets`
    conversational: bool
    columns: set[str]
    held_out_hash: str | None  # with `eval_fraction`
    notes: list[str]  # about files and columns that were not used


def split_rows(
    config: Config,
    data: InMemory | None = None,
    eval_data: InMemory | None = None,
    required: bool = True,
) -> Split:
    """Rows are held out before any is dropped, so that every method holds out the same ones."""
    settings = config.data
    if data is not None:
        sources = [Source(given_rows(data, "data"), settings)]
    elif settings.train:
        sources = open_sources(settings.train, settings, TRAIN_SPLITS, config.online)
    elif config.online and config.has_environment:
        seeds = [{"seed": number} for number in range(_SEED_ROWS)]
        sources = [Source(given_rows(seeds, "env"), settings)]
    elif required or settings.eval_fraction:
        raise InputError("data.train: is required")
    else:
        sources = []
    conversational = bool(settings.system_prompt or config.env)
    columns: set[str] = set()
    unused: dict[str, None] = {}
    with waiting("Reading the rows") as wait:
        for item in wait.counting(_items(config, sources)):
            conversational = conversational or item.conversational
            columns.update(item.columns)
            unused |= dict.fromkeys(item.unused)
    if config.env and config.online:
        unused.pop("tools", None)  # it may hold only names
    skipped = [name for source in sources for name in source.rows.skipped]
    passed = {"Files": skipped, "Columns": list(unused)}
    notes = [f"{kind} not used: {', '.join(names):.300}" for kind, names in passed.items() if names]

    held = _held_out_rows(config, sources)
    prompts = HeldOutPrompts(PromptKeys(config, (_items(config, [own]) for own in sources)))

    def part(held_out: bool) -> Iterator[Item]:
        return (item for n, item in enumerate(_items(config, sources)) if (n in held) == held_out)

    def train() -> Iterator[Item]:
        for item in part(False):
            yield replace(item, dropped=_ALSO_HELD_OUT) if item in prompts else item

    digest, evaluated = hashlib.sha256(), []
    if held:
        selected = _evaluated(config, len(held))
        for number, item in enumerate(part(True)):
            digest.update(ascii(item.columns or item.replies).encode())
            digest.update("".join(image.key for image in item.images).encode())
            prompts.add(item)
            if number in selected:
                evaluated.append(without_overlap(item, settings) if item.raw else item)
    evaluated += eval_items(config, eval_data, prompts.add)
    conversational = conversational or any(item.conversational for item in evaluated)
    columns.update(name for item in evaluated for name in item.columns)
    held_out_hash = digest.hexdigest() if held else None
    return Split(train, evaluated, conversational, columns, held_out_hash, notes)


@waiting("Reading the held-out rows")
def eval_items(
    config: Config,
    eval_data: InMemory | None = None,
    on_item: Callable[[Item], None] = lambda item: None,
) -> list[Item]:
    """The items of `data.eval` or of `eval_data`, and then those of `data.eval_sets`.

    `on_item` is given every item, including those beyond `eval.max_rows`.
    """

    def opened(given: Sources) -> list[Source]:
        return open_sources(given, config.data, EVAL_SPLITS, config.online or bool(config.rewards))

    sets: dict[str | None, list[Source]] = {}
    if eval_data is not None:
        sets[None] = [Source(given_rows(eval_data, "eval_data"), config.data)]
    elif config.data.eval:
        sets[None] = opened(config.data.eval)
    sets |= {name: opened(given) for name, given in config.data.eval_sets.items()}
    found = []
    for name, sources in sets.items():
        items, count = partial(_items, config, sources, allow_prompt_only=bool(config.rewards)), 0
        for item in items():
            on_item(item)
            count += 1
        selected = _evaluated(config, count)
        found += [replace(item, eval_set=name) for n, item in enumerate(items()) if n in selected]
    return found


def training_prompts(config: Config, split: Split) -> HeldOutPrompts:
    """What a run trains on, and so what no later evaluation of its model may ask."""
    sets = (rows for _, rows in groupby(split.train(), attrgetter("source")))
    prompts = HeldOutPrompts(PromptKeys(config, sets))
    for row in split.train():
        if not row.dropped:
            prompts.add(row)
    return prompts


def given_items(config: Config, rows: InMemory, name: str) -> Iterator[Item]:
    """Rows from Python, read as the run's training rows are. Their files may then change."""
    for item in _items(config, [Source(given_rows(rows, name), config.data, spools_images=False)]):
        held = (replace(image, source=image.read()) for image in item.images)
        yield replace(item, images=tuple(held))


@waiting("Choosing the held-out rows")
def _held_out_rows(config: Config, sources: list[Source]) -> set[int]:
    if not (fraction := config.data.eval_fraction):
        return set()
    items = partial(_items, config, as_prompts=True)
    keys = PromptKeys(config, (items([source]) for source in sources))
    return held_out_rows(list(map(keys, items(sources))), fraction, config.eval_seed)


def _evaluated(config: Config, count: int) -> set[int]:
    return drawn(count, config.eval.max_rows, seed=0)  # the same rows in every run


def _items(
    config: Config, sources: list[Source], allow_prompt_only: bool = False, as_prompts: bool = False
) -> Iterator[Item]:
    """`as_prompts` reads a row as an online algorithm would, so that all see the same prompt."""
    for source, row in all_rows(sources):
        from_reset = config.online and config.has_environment  # it may give the whole prompt
        if from_reset and lacks_prompt(row, source.settings):
            row = replace(row, values=row.values | {"prompt": ""})
        item = source.item(row, config.algorithm.learns_from, allow_prompt_only)
        if config.online and not item.has_prompt and not from_reset:
            raise InputError(f"{row.origin}: the prompt is empty; it should be text or messages")
        if as_prompts and not (config.online or item.raw):
            with suppress(InputError):  # no online algorithm can use the row
                item = source.item(row, "prompts")
        yield from chunks(item, config.data) if item.raw else [item]
