"""Metrics of scored samples, and the choice of which samples to log."""

import json
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean, stdev
from typing import Any

from ray_rlhf.config.rewards import MathReward
from ray_rlhf.config.secrets import redacted_episode
from ray_rlhf.config.settings import Config
from ray_rlhf.core.images import Images
from ray_rlhf.core.records import EvalScores, LoggedSample, Metrics, Prompt, Sample, Scores
from ray_rlhf.core.redaction import scrub
from ray_rlhf.data.items import as_messages, assistant_turn
from ray_rlhf.text.image_marks import readable

_THUMBNAILS, _THUMBNAIL_SIDE, _THUMBNAIL_QUALITY = 4, 192, 70  # the first few of each prompt
_COLUMNS, _CELL_CHARACTERS = 32, 500  # the most of a row that a run logs


def step_metrics(samples: list[Sample], scores: Scores, group: int) -> Metrics:
    equal = fmean(not scores.differ(slice(at, at + group)) for at in range(0, len(samples), group))
    rewards = {
        **({"groups/equal": equal} if group > 1 else {}),
        "reward/mean": _mean(scores.total),
        "reward/std": _std(scores.total),
        "reward/missing": scores.total.count(None),
        "reward/failed": _failed(scores),
        **_by_reward(scores),
    }
    return {
        **(rewards if scores.by_reward else {}),  # distillation may have none
        "prompt/answered": fmean(not sample.prompt.continued for sample in samples),
        "response/length": fmean(sample.response.length for sample in samples),
        "response/ended": fmean(sample.response.ended for sample in samples),
        **_episode_metrics("episode", samples),
    }


def eval_metrics(
    config: Config, samples: list[Sample], scores: Scores
) -> tuple[Metrics, EvalScores]:
    """The metrics without their `eval/`, and each prompt's value of those that are of rewards.

    A prompt's samples are not independent, so means and standard errors are over prompts.
    """
    size, named = config.eval.samples_per_prompt, dict(scores.by_reward)
    metrics: Metrics = {}
    if config.has_training_reward or not config.distills:
        named = {"reward": scores.total} | named
        metrics = {"missing": scores.total.count(None), "failed": _failed(scores)}
    if maths := _math_reward(config):
        named["accuracy"] = scores.by_reward[str(maths.id)]
    by_prompt = {name: _by_group(fmean, values, size) for name, values in named.items()}
    if size > 1 and scores.by_reward:
        by_prompt |= _passes(config, scores)
    for name, values in by_prompt.items():
        error = "stderr" if name == "reward" else f"{name}_stderr"
        metrics |= {name: _mean(values), error: _stderr(values)}
    metrics["length"] = fmean(sample.response.length for sample in samples)
    metrics |= {name: _mean(values) for name, values in scores.measures.items()}
    return metrics | _episode_metrics("episode", samples), by_prompt


def _passes(config: Config, scores: Scores) -> EvalScores:
    """A sample passes with 1 from the first `math` or `code` reward, or else from their sum."""
    checks = [str(reward.id) for reward in config.rewards if reward.type in ("math", "code")]
    values, size = (
        scores.by_reward[checks[0]] if checks else scores.total,
        config.eval.samples_per_prompt,
    )
    passed = [None if value is None else float(value >= 1) for value in values]
    any_of = _by_group(max, passed, size)
    return {"pass@1": _by_group(fmean, passed, size), f"pass@{size}": any_of, "pass@k": any_of}


def _by_group(
    reduce: Callable[[list[float]], float], values: Sequence[float | None], size: int
) -> list[float | None]:
    groups = (values[at : at + size] for at in range(0, len(values), size))
    known = ([value for value in group if value is not None] for group in groups)
    return [reduce(group) if group else None for group in known]


def samples_to_log(config: Config, samples: list[Sample], scores: Scores) -> list[LoggedSample]:
    """At most `train.log_samples`, spread evenly so that they show different prompts."""
    return [logged(config, samples[row], scores, row) for row in spread(config, len(samples))]


def spread(config: Config, size: int) -> list[int]:
    """The positions of the samples to log."""
    count = min(config.train.log_samples, size)
    return [index * size // count for index in range(count)]


def worst(badness: Sequence[float | None], group: int, count: int) -> list[int]:
    """The groups with the highest means, from the worst on, as the position of each one's worst."""
    means = {n: x for n, x in enumerate(_by_group(fmean, badness, group)) if x is not None}
    known = {at: value for at, value in enumerate(badness) if value is not None}
    return [
        max(filter(known.__contains__, range(n * group, (n + 1) * group)), key=known.__getitem__)
        for n in sorted(means, key=lambda n: -means[n])[:count]
    ]


def thumbnails(images: Images) -> list[str] | None:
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


def _math_reward(config: Config) -> MathReward | None:
    return next((reward for reward in config.rewards if isinstance(reward, MathReward)), None)


def _gold(config: Config, columns: dict[str, Any]) -> str | None:
    """From the `math` reward's column, or else from those that verl's rewards read."""
    maths = _math_reward(config)
    cells = map(columns.get, [maths.column] if maths else ["ground_truth", "answer"])
    return next((str(cell) for cell in cells if cell is not None), None)


def logged(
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
        images=thumbnails(prompt.images),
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


def _episode_metrics(prefix: str, samples: list[Sample]) -> Metrics:
    responses = [sample.response for sample in samples if sample.response.episode]
    episodes = [response.episode for response in responses if response.episode]
    counts: dict[str, list[int]] = {
        "turns": [len(response.turn_lengths) for response in responses],
        "sequences": [len(response.earlier) + 1 for response in responses],
        "tool_calls": [episode.tool_calls for episode in episodes],
        "errors": [episode.errors for episode in episodes],
        "timeouts": [bool(episode.failure and episode.failure.timed_out) for episode in episodes],
        "failed": [bool(episode.failure) for episode in episodes],
    }
    return {f"{prefix}/{name}": fmean(values) for name, values in counts.items() if values}


def _failed(scores: Scores) -> int:
    return len(scores.failures) - scores.failures.count(None)


def _by_reward(scores: Scores) -> Metrics:
    named: dict[str, Iterable[float | None]] = {**scores.by_reward, **scores.measures}
    return {f"reward/{name}": _mean(values) for name, values in named.items()}


def _mean(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return fmean(known) if known else math.nan


def _stderr(values: list[float | None]) -> float:
    return _std(values) / math.sqrt(max(len(values) - values.count(None), 1))


def _std(values: Iterable[float | None]) -> float:
    known = [value for value in values if value is not None]
    return stdev(known) if len(known) > 1 else math.nan
