"""`score`: running the rewards on the responses that the training data already has."""

import json
import math
import sys
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from ray_rlhf.config.base import only_auto, with_values
from ray_rlhf.config.paths import check_paths
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.importing import import_libraries
from ray_rlhf.core.records import Prompt, Response, Sample
from ray_rlhf.core.waiting import waiting
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import read_item
from ray_rlhf.data.items import Item, as_messages
from ray_rlhf.data.row_counts import RowCounts
from ray_rlhf.data.rows import TRAIN_SPLITS
from ray_rlhf.data.sources import Source, all_rows, open_sources
from ray_rlhf.reporting.terminal import Terminal
from ray_rlhf.rewards.gold import with_gold_checked
from ray_rlhf.rewards.outcomes import joined
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from ray_rlhf.text.conversation import reasoning_and_answer
from ray_rlhf.text.image_marks import images_in, readable

_SHOWN = 3  # of the lowest rewards, and of the highest


class ScoredRow(NamedTuple):
    sample: Sample
    total: float | None
    by_reward: dict[str, float | None]
    failure: str | None


def show_scores(config: Config, as_json: bool) -> None:
    rows = score_rows(config)
    if as_json:
        for row in rows:
            failure = {"failure": row.failure} if row.failure else {}
            print(json.dumps({"reward": row.total, "rewards": row.by_reward} | failure))
        return
    terminal = Terminal()
    columns = {name: [row.by_reward[name] for row in rows] for name in rows[0].by_reward}
    for name, values in ({"reward": [row.total for row in rows]} | columns).items():
        known = [value for value in values if value is not None] or [math.nan]
        figures = f"mean {fmean(known):z.4f}, from {min(known):z.4g} to {max(known):z.4g}"
        terminal.say(f"{name}: {figures}; {values.count(None):,} of {len(rows):,} rows have none")
    for cause, count in Counter(row.failure for row in rows if row.failure).most_common(_SHOWN):
        terminal.say(f"{count:,} of {len(rows):,} rows have the worst score, as {cause}")
    ranked = sorted((row.total, n) for n, row in enumerate(rows) if row.total is not None)
    for total, n in dict.fromkeys(ranked[:_SHOWN] + ranked[-_SHOWN:]):
        terminal.say(f"row {n + 1}: {total:z.4g} for {rows[n].sample.response.text[-120:]!r}")


def score_rows(config: Config) -> list[ScoredRow]:
    if not config.rewards or not config.data.train:
        raise InputError("score needs rewards, and a data.train that has responses")
    check_paths(config)
    rows = all_rows(open_sources(config.data.train, config.data, TRAIN_SPLITS, False))
    items = list(with_gold_checked(config, (_item(source, row) for source, row in rows)))
    counts = RowCounts()
    for item in items:
        if item.dropped:
            counts.drop(item, item.dropped)
    for line in counts.lines():
        print(f"In training: {line}", file=sys.stderr)
    columns = dict.fromkeys(name for item in items for name in item.columns if name != "prompt")
    with ExitStack() as stack:
        config, tokenizer = with_values(config, only_auto(config, {"rollout.chunk_size": 64})), None
        if {"function", "model"} & {reward.type for reward in config.rewards}:  # these need torch
            config, tokenizer = _with_tokenizer(config, stack)
        check_rewards(config, columns)
        scorer, size = Scorer(config, sampled=False), int(config.rollout.chunk_size)
        samples = [_sample(item, columns, tokenizer) for item in items]
        chunks = []
        with waiting("Running the rewards", total=len(samples)) as wait:
            for start in range(0, len(samples), size):
                wait.done = start
                chunks.append(scorer.score(samples[start : start + size], step=0, evaluating=True))
        scores = joined(config, chunks)
    return [
        ScoredRow(
            sample,
            scores.total[row],
            {name: values[row] for name, values in scores.by_reward.items()},
            scores.failures[row],
        )
        for row, sample in enumerate(samples)
    ]


def _item(source: Source, row: SourceRow) -> Item:
    """The response is the one that SFT would train on. The columns are an online run's."""
    online, settings = source.item(row, "prompts"), source.settings
    if settings.format in ("prompts", "verl"):
        settings = settings.model_copy(update={"format": "auto"})
    item = read_item(row, settings, "responses")
    if not item.replies[0]:
        raise InputError(f"{row.origin}: there is no response to score")
    return replace(item, columns=online.columns, images=tuple(x.on_disk() for x in item.images))


def _with_tokenizer(config: Config, stack: ExitStack) -> tuple[Config, Any]:
    import_libraries()
    from ray_rlhf.core import hardware
    from ray_rlhf.reporting.library_logs import LibraryLogs
    from ray_rlhf.store.finished import starting_model
    from ray_rlhf.text.tokenizer import load_tokenizer

    stack.enter_context(LibraryLogs().capturing())
    dtype = hardware.probe().fastest_dtype
    config = config.model_copy(update={"model": starting_model(config.model)})
    config = with_values(config, only_auto(config, {"model.dtype": dtype, "train.steps": 0}))
    return config, load_tokenizer(config.model)


def _sample(item: Item, columns: dict[str, None], tokenizer: Any) -> Sample:
    *earlier, last = item.replies[0]
    reasoning, text = reasoning_and_answer(last)[0], last["content"]
    if reasoning and "</think>" not in text:
        text = f"<think>\n{reasoning}\n</think>\n\n{text}"
    calls = (
        json.dumps(call["function"], ensure_ascii=False) for call in last.get("tool_calls", ())
    )
    text += "".join(f"\n<tool_call>\n{call}\n</tool_call>" for call in calls)
    ids = tokenizer.encode(text, add_special_tokens=False) if tokenizer else []
    continued = isinstance(item.prompt, str) and not (tokenizer and tokenizer.chat_template)
    content = as_messages(item.prompt) + earlier if earlier else item.prompt
    own = {name: item.columns.get(name) for name in columns}
    images = images_in(as_messages(content), item.images) if item.images else ()
    prompt = Prompt(readable(content) if images else content, [], own, continued, images=images)
    return Sample(prompt, Response(ids, [], text, ended=True))
