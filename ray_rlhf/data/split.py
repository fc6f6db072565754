"""Checking a run's rows, and splitting them into training and held-out ones, before tokenising."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from ray_rlhf.config.data import DataSettings, Sources
from ray_rlhf.config.settings import Config
from ray_rlhf.data.formats import lacks_prompt
from ray_rlhf.data.items import Item, assistant_turn
from ray_rlhf.data.rows import EVAL_SPLITS, TRAIN_SPLITS, InMemory, given_rows
from ray_rlhf.data.shuffling import drawn
from ray_rlhf.data.sources import Source, all_rows, open_sources
from ray_rlhf.errors import InputError

_SEED_ROWS = 1000  # for an environment that makes its own problems


@dataclass(frozen=True)
class Split:
    train: Callable[[], Iterator[Item]]  # read afresh at each call
    eval: list[Item]  # with those of `data.eval_sets`
    conversational: bool
    columns: set[str]
    held_out_hash: str | None  # with `eval_fraction`
    notes: list[str]  # about files and columns that were not used


def split_rows(
    config: Config, data: InMemory | None = None, eval_data: InMemory | None = None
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
    else:
        raise InputError("data.train: is required")
    count, conversational = 0, bool(settings.system_prompt or config.env)
    columns: set[str] = set()
    unused: dict[str, None] = {}
    for item in _items(config, sources):
        count, conversational = count + 1, conversational or item.conversational
        columns.update(item.columns)
        unused |= dict.fromkeys(item.unused)
    if config.env and config.online:
        unused.pop("tools", None)  # it may hold only names
    skipped = [name for source in sources for name in source.rows.skipped]
    passed = {"Files": skipped, "Columns": list(unused)}
    notes = [f"{kind} not used: {', '.join(names):.300}" for kind, names in passed.items() if names]

    held: set[int] = set()
    if fraction := settings.eval_fraction:
        if count < 2:
            raise InputError("data.eval_fraction needs at least two rows to split")
        held = drawn(count, min(max(round(fraction * count), 1), count - 1), config.eval_seed)

    def part(held_out: bool) -> Iterator[Item]:
        return (item for n, item in enumerate(_items(config, sources)) if (n in held) == held_out)

    digest, evaluated = hashlib.sha256(), []
    if held:
        selected = _evaluated(config, len(held))
        for number, item in enumerate(part(True)):
            digest.update(ascii(item.columns or item.replies).encode())
            if number in selected:
                evaluated.append(item)
        evaluated += _named_items(config)
    else:
        evaluated = eval_items(config, eval_data)
    conversational = conversational or any(item.conversational for item in evaluated)
    columns.update(name for item in evaluated for name in item.columns)
    held_out_hash = digest.hexdigest() if held else None
    return Split(lambda: part(False), evaluated, conversational, columns, held_out_hash, notes)


def eval_items(config: Config, eval_data: InMemory | None = None) -> list[Item]:
    """The items of `data.eval` or of `eval_data`, and then those of `data.eval_sets`."""
    items = []
    if eval_data is not None:
        items = _selected(config, [Source(given_rows(eval_data, "eval_data"), config.data)])
    elif config.data.eval:
        items = _read_held_out(config, config.data.eval)
    return items + _named_items(config)


def _named_items(config: Config) -> list[Item]:
    sets = config.data.eval_sets.items()
    return [
        replace(one, eval_set=name) for name, own in sets for one in _read_held_out(config, own)
    ]


def _read_held_out(config: Config, given: Sources) -> list[Item]:
    by_line = config.online or bool(config.rewards)
    return _selected(config, open_sources(given, config.data, EVAL_SPLITS, by_line))


def _selected(config: Config, sources: list[Source]) -> list[Item]:
    items = partial(_items, config, sources, allow_prompt_only=bool(config.rewards))
    selected = _evaluated(config, sum(1 for _ in items()))
    return [item for number, item in enumerate(items()) if number in selected]


def _evaluated(config: Config, count: int) -> set[int]:
    return drawn(count, config.eval.max_rows, seed=0)  # the same rows in every run


def _items(
    config: Config, sources: list[Source], allow_prompt_only: bool = False
) -> Iterator[Item]:
    for source, row in all_rows(sources):
        from_reset = config.online and config.has_environment  # it may give the whole prompt
        if from_reset and lacks_prompt(row, source.settings):
            row = replace(row, values=row.values | {"prompt": ""})
        item = source.item(row, config.algorithm.learns_from, allow_prompt_only)
        if config.online and not item.has_prompt and not from_reset:
            raise InputError(f"{row.origin}: the prompt is empty; it should be text or messages")
        yield from _chunks(item, config.data) if item.raw else [item]


def _chunks(document: Item, settings: DataSettings) -> Iterator[Item]:
    text = document.replies[0][0]["content"]
    size, overlap = settings.chunk_chars, settings.chunk_overlap
    for number, start in enumerate(range(0, max(len(text) - overlap, 1), size - overlap), 1):
        yield replace(
            document,
            origin=f"{document.origin}, chunk {number}",
            replies=[assistant_turn(text[start : start + size])],
            ends=start + size >= len(text),
        )
