"""DAPO's dynamic sampling: groups of equal rewards give no gradient, so others replace them."""

import math
from collections.abc import Callable
from dataclasses import replace

from ray_rlhf.core import notices
from ray_rlhf.core.records import Metrics, Scores
from ray_rlhf.driver.rollouts import ScoredBatch


def with_useful_groups(
    first: ScoredBatch, size: int, rounds: int, draw: Callable[[int, int], ScoredBatch]
) -> tuple[ScoredBatch, Metrics]:
    """`first`, with its tied groups replaced. Any that are left at the end lose their scores.

    `draw(round, prompts)` samples and scores more groups of this `size`, at most `rounds` times.
    """
    samples, scores, timings = list(first.samples), list(first.scores.total), dict(first.timings)
    failures = list(first.scores.failures)
    wanted, useful = len(samples) // size, _useful(first, size)
    gaps = [at for at in range(0, len(samples), size) if at not in useful]
    drawn, taken = wanted, 0
    while gaps and taken < rounds:
        taken, found = taken + 1, wanted - len(gaps)
        count = min(math.ceil(len(gaps) * drawn / max(found, 1)), wanted)  # at the rate so far
        more, drawn = draw(taken, count), drawn + count
        for at in _useful(more, size)[: len(gaps)]:
            gap = slice(gaps[0], gaps.pop(0) + size)
            samples[gap] = more.samples[at : at + size]
            scores[gap] = more.scores.total[at : at + size]
            failures[gap] = more.scores.failures[at : at + size]
        for name in ("time/rollout", "time/reward", "rollout/decode_steps", "rollout/preempted"):
            timings[name] += more.timings[name]
        timings["rollout/fast_path"] *= more.timings["rollout/fast_path"]
    for gap_start in gaps:
        scores[gap_start : gap_start + size] = [None] * size
        failures[gap_start : gap_start + size] = [None] * size
    if len(gaps) == wanted:
        notices.post(
            f"Dynamic sampling found no group with different rewards among {drawn} prompts, so a "
            "step made no update; `dynamic/filled` is 0 at each such step"
        )
    metrics = {"dynamic/prompts": drawn, "dynamic/filled": 1 - len(gaps) / wanted}
    kept = Scores(scores, {}, {}, failures=failures)
    return replace(first, samples=samples, scores=kept, timings=timings), metrics


def _useful(batch: ScoredBatch, size: int) -> list[int]:
    """The first row of each group that has two different rewards."""
    starts = range(0, len(batch.samples), size)
    return [at for at in starts if batch.scores.differ(slice(at, at + size))]
