"""Metrics of scored samples, and of an offline algorithm's held-out rows."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean, stdev

from ray_rlhf.config.rewards import MathReward
from ray_rlhf.config.settings import Config
from ray_rlhf.core.records import EvalScores, Metrics, Sample, Scores
from ray_rlhf.core.standard_errors import clustered_stderr, scores_by_row
from ray_rlhf.training.offline_loss import ExampleSums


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
    if maths := math_reward(config):
        named["accuracy"] = scores.by_reward[str(maths.id)]
    by_prompt = {name: by_group(fmean, values, size) for name, values in named.items()}
    if size > 1 and scores.by_reward:
        by_prompt |= _passes(config, scores)
    for name, values in by_prompt.items():
        error = "stderr" if name == "reward" else f"{name}_stderr"
        metrics |= {name: _mean(values), error: _stderr(values)}
    metrics["length"] = fmean(sample.response.length for sample in samples)
    metrics |= {name: _mean(values) for name, values in scores.measures.items()}
    return metrics | _episode_metrics("episode", samples), by_prompt


def math_reward(config: Config) -> MathReward | None:
    return next((reward for reward in config.rewards if isinstance(reward, MathReward)), None)


def _passes(config: Config, scores: Scores) -> EvalScores:
    """A sample passes with 1 from the first `math` or `code` reward, or else from their sum."""
    checks = [str(reward.id) for reward in config.rewards if reward.type in ("math", "code")]
    values, size = (
        scores.by_reward[checks[0]] if checks else scores.total,
        config.eval.samples_per_prompt,
    )
    passed = [None if value is None else float(value >= 1) for value in values]
    any_of = by_group(max, passed, size)
    return {"pass@1": by_group(fmean, passed, size), f"pass@{size}": any_of, "pass@k": any_of}


def by_group(
    reduce: Callable[[list[float]], float], values: Sequence[float | None], size: int
) -> list[float | None]:
    groups = (values[at : at + size] for at in range(0, len(values), size))
    known = ([value for value in group if value is not None] for group in groups)
    return [reduce(group) if group else None for group in known]


def loss_metrics(rows: Sequence[ExampleSums]) -> tuple[Metrics, EvalScores]:
    """An offline algorithm's held-out means with their standard errors, and each row's values."""
    names = dict.fromkeys(name for row in rows for name in row.sums)
    clusters = {name: [(row.sums.get(name, 0.0), row.terms) for row in rows] for name in names}
    terms = sum(row.terms for row in rows)
    means = {name: sum(total for total, _ in own) / terms for name, own in clusters.items()}
    means["loss_stderr"] = clustered_stderr(clusters["loss"])
    if (accuracy := means.get("accuracy")) is not None:
        means["accuracy_stderr"] = math.sqrt(max(accuracy * (1 - accuracy), 0) / len(rows))
    return means, {name: scores_by_row(own) for name, own in clusters.items()}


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
