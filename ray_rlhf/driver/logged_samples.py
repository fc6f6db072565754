"""Which samples a run logs, and what their lines hold."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any

from ray_rlhf.config.secrets import redacted_episode
from ray_rlhf.config.settings import Config
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import (
    LoggedSample,
    Prompt,
    Sample,
    Scores,
    TrainingExample,
)
from ray_rlhf.core.redaction import scrub
from ray_rlhf.data.items import as_messages, assistant_turn
from ray_rlhf.driver.metrics import by_group, math_reward
from ray_rlhf.driver.rollouts import Rollouts, ScoredBatch
from ray_rlhf.text.image_marks import readable
from ray_rlhf.training.offline_loss import ExampleSums
from ray_rlhf.training.rank import ModelRank

_THUMBNAILS, _THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = 4, 192, 70  # the first few of each prompt
_COLUMNS, _CELL_CHARACTERS = 32, 500  # the most of a row that a run logs


def samples_to_log(config: Config, samples: list[Sample], scores: Scores) -> list[LoggedSample]:
    """At most `train.log_samples`, spread evenly so that they show different prompts."""
    return [_logged(config, samples[row], scores, row) for row in _spread(config, len(samples))]


def evaluated_to_log(
    config: Config, batch: ScoredBatch, losses: list[float], every_sample: bool
) -> list[LoggedSample]:
    """The worst have the lowest rewards. In distillation with no reward, `losses` decide."""
    size, totals = config.eval.samples_per_prompt, batch.scores.total

    def line(at: int, place: int | None = None) -> LoggedSample:
        sample = _logged(config, batch.samples[at], batch.scores, at, whole=every_sample)
        return replace(sample, row=at // size, loss=losses[at] if losses else None, worst=place)

    if every_sample:
        return [line(at) for at in range(len(batch.samples))]
    by_loss = losses and all(total is None for total in totals)
    badness = losses if by_loss else [None if total is None else -total for total in totals]
    places = enumerate(_worst(badness, size, config.train.log_samples), 1)
    return [*map(line, _spread(config, len(batch.samples))), *(line(at, n) for n, at in places)]


def examples_to_log(
    rollouts: Rollouts, examples: list[TrainingExample], sums: list[ExampleSums], every_sample: bool
) -> list[LoggedSample]:
    """The rows with the highest losses, or all. Nothing is sampled, so responses are the data's."""
    losses = [
        named["loss"] / terms if terms and math.isfinite(named["loss"]) else None
        for named, terms in sums
    ]
    most = rollouts.config.train.log_samples
    rows = range(len(examples)) if every_sample else _worst(losses, 1, most)
    sequences = [examples[row].sequences for row in rows]
    starts = [min(x.spans[0][0] if x.spans else 0 for x in own) for own in sequences]
    pieces = [
        [own[0].ids[:start], *(x.ids[start:] for x in own)]
        for own, start in zip(sequences, starts, strict=True)
    ]
    texts, samples = scrub(rollouts.workers.call(_decoded, pieces)), []
    for at, row in enumerate(rows):
        (prompt, response, *rejected), ids = texts[at], pieces[at]
        samples.append(
            LoggedSample(
                *(prompt, response, ids[0], ids[1], math.nan, examples[row].reward),
                images=_thumbnails(sequences[at][0].images),
                columns={"rejected": rejected[0]} if rejected else None,
                row=row,
                loss=losses[row],
                worst=None if every_sample else at + 1,
            )
        )
    return samples


def _decoded(rank: ModelRank, rows: list[list[list[int]]]) -> list[list[str]]:
    tokenizer = rank.runner.model.base.tokenizer
    return [[tokenizer.decode(ids, skip_special_tokens=True) for ids in row] for row in rows]


def _spread(config: Config, size: int) -> list[int]:
    """The positions of the samples to log."""
    count = min(config.train.log_samples, size)
    return [index * size // count for index in range(count)]


def _worst(badness: Sequence[float | None], group: int, count: int) -> list[int]:
    """The groups with the highest means, from the worst on, as the position of each one's worst."""
    means = {n: x for n, x in enumerate(by_group(fmean, badness, group)) if x is not None}
    known = {at: value for at, value in enumerate(badness) if value is not None}
    return [
        max(filter(known.__contains__, range(n * group, (n + 1) * group)), key=known.__getitem__)
        for n in sorted(means, key=lambda n: -means[n])[:count]
    ]


def _thumbnails(images: Images) -> list[str] | None:
    return [x.preview(_THUMBNAIL_SIDE, _THUMBNAIL_QUALITY) for x in images[:_THUMBNAILS]] or None


def _columns(prompt: Prompt, whole: bool) -> dict[str, Any] | None:
    """As JSON can hold them, and without one that only repeats the prompt."""
    cells = ((str(name), _plain(value)) for name, value in prompt.columns.items())
    own = ((name, scrub(cell)) for name, cell in cells if cell not in (None, prompt.content))
    if not whole:
        own = ((name, _shortened(cell)) for name, cell in islice(own, _COLUMNS))
    return dict(own) or None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} bytes"
    return value if isinstance(value, str | int | float | None) else str(value)


def _shortened(cell: Any) -> Any:
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return cell if len(text) <= _CELL_CHARACTERS else f"{text[:_CELL_CHARACTERS]} …"


def _gold(config: Config, columns: dict[str, Any]) -> str | None:
    """From the `math` reward's column, or else from those that verl's rewards read."""
    maths = math_reward(config)
    cells = map(columns.get, [maths.column] if maths else ["ground_truth", "answer"])
    return next((str(cell) for cell in cells if cell is not None), None)


def _logged(
    config: Config, sample: Sample, scores: Scores, row: int, whole: bool = False
) -> LoggedSample:
    """A `whole` one has its columns in full, and a chat's messages even if it is no episode."""
    prompt, response = sample.prompt, sample.response
    line = LoggedSample(
        prompt=prompt.text,
        response=response.text,
        prompt_ids=prompt.ids,
        response_ids=response.ids,
        logprob=sum(response.logprobs),
        reward=scores.total[row],
        rewards={name: values[row] for name, values in scores.by_reward.items()},
        gold=_gold(config, prompt.columns),
        failure=scores.failures[row],
        images=_thumbnails(prompt.images),
        columns=_columns(prompt, whole),
    )
    if not (episode := response.episode):
        if whole and isinstance(prompt.content, list):
            return replace(line, messages=prompt.content + assistant_turn(response.text))
        return line
    line = replace(
        line,
        messages=as_messages(prompt.content) + episode.messages,
        response_mask=sample.tokens.mask[len(prompt.ids) :],
        failure=episode.failure.message if episode.failure else line.failure,
        sequences=[
            {
                "messages": readable(sequence.messages) if sequence.images else sequence.messages,
                "prompt_ids": sequence.prompt_ids,
                "response_ids": sequence.response_ids,
                "response_mask": sequence.tokens.mask[len(sequence.prompt_ids) :],
            }
            for sequence in episode.sequences
        ]
        or None,
    )
    return redacted_episode(config, line)
