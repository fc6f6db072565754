"""Turning prompts into scored samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import torch

from ray_rlhf import notices
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import vllm_shares_gpus
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.errors import EpisodeError
from ray_rlhf.records import Metrics, Prompt, Request, Response, Sample, Scores, Task, Weights
from ray_rlhf.rewards.outcomes import joined
from ray_rlhf.training.collectives import SINGLE_RANK, Ranks
from ray_rlhf.training.failures import raising_together
from ray_rlhf.training.score_watch import ScoreWatch
from ray_rlhf.training.workers import Samplers, Workers

_CAUSES_TOLD = 3  # of one batch's failures


@dataclass(frozen=True)
class ScoredBatch:
    samples: list[Sample]
    scores: Scores
    version: int  # of the weights that sampled it
    timings: Metrics


class _Sampled(NamedTuple):
    samples: list[Sample]
    scoring: list[Callable[[], Scores]]  # each waits for one chunk's scores
    timings: Metrics


class Pending(NamedTuple):
    """A submitted batch. Each future is None on a rank that has no part in that work."""

    sampled: Future[_Sampled] | None
    scored: Future[ScoredBatch] | None


class _InlineExecutor(Executor):
    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(call(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Rollouts:
    """`submit` takes weights and prompts, and `result` returns their scored samples.

    With `max_staleness`, batches are made in background threads while the learner works. Only
    rank 0 talks to the workers. With `colocated`, every rank samples on its own weights.
    """

    def __init__(
        self,
        config: Config,
        workers: Workers,
        ranks: Ranks = SINGLE_RANK,
        colocated: Samplers | None = None,
    ) -> None:
        self.config, self.workers, self.ranks, self.colocated = config, workers, ranks, colocated
        overlaps = config.online and config.rollout.max_staleness > 0
        self.shares_gpus = vllm_shares_gpus(config)
        in_turns = colocated or self.shares_gpus
        self.sampling = ThreadPoolExecutor(1) if overlaps and not in_turns else _InlineExecutor()
        self.scoring = ThreadPoolExecutor(1) if overlaps else _InlineExecutor()
        self.watch = ScoreWatch(config)
        self.failed = False  # `result` has raised, which it does on every rank

    def submit(
        self,
        weights: Weights,
        prompts: list[Prompt],
        step: int,
        evaluating: bool = False,
        refill: int = 0,
    ) -> Pending:
        """`refill` numbers the further rounds of dynamic sampling within the step."""
        if self.shares_gpus:  # vLLM wakes into the memory that every rank has given back
            torch.cuda.empty_cache()
            self.ranks.all_gather(None)
        if not (self.ranks.is_main or self.colocated):
            return Pending(None, None)
        sampled = self.sampling.submit(self._sample, weights, prompts, step, evaluating, refill)
        if not self.ranks.is_main:
            return Pending(sampled, None)
        scored = self.scoring.submit(_wait_for_scores, self.config, sampled, weights.version)
        return Pending(sampled, scored)

    def result(self, pending: Pending, step: int | None = None) -> ScoredBatch:
        """Every rank gets all the samples, but only the trunk outputs that it already holds.

        Any error in sampling or scoring is raised here, and not in `submit`. `step` marks a
        training step's own batch, which must have enough scores.
        """
        try:
            with raising_together(self.ranks):
                own = pending.sampled and pending.sampled.result()
                scored = pending.scored and pending.scored.result()
            batch = self.ranks.broadcast(lambda: scored)
            assert batch
            check_episodes(batch.samples)
            if step:
                self.watch.check(batch.scores, step)
            for cause in list(dict.fromkeys(filter(None, batch.scores.failures)))[:_CAUSES_TOLD]:
                notices.post(f"Some samples rank last, as {cause}; `reward/failed` counts them")
        except Exception:
            self.failed = True
            raise
        return replace(batch, samples=own.samples) if own else batch

    def close(self) -> None:
        for executor in (self.sampling, self.scoring):
            executor.shutdown(wait=False, cancel_futures=True)

    def _sample(
        self, weights: Weights, prompts: list[Prompt], step: int, evaluating: bool, refill: int
    ) -> _Sampled:
        """Sample a response to each prompt, and start scoring each chunk as soon as it is full."""
        config, size = self.config, not_auto(self.config.rollout.chunk_size)
        seed: tuple[int, ...] = (config.seed, Purpose.SAMPLE, step)
        if refill:
            seed = (config.seed, Purpose.REFILL_SAMPLE, step, refill)
        temperature = config.rollout.temperature
        if evaluating:  # every evaluation has the same random numbers, so only the model differs
            seed = (config.eval_seed, Purpose.EVALUATE)
            temperature = not_auto(config.eval.temperature)
        began, samples, steps = perf_counter(), list[Sample](), 0
        scoring: list[Callable[[], Scores]] = []
        samplers = self.colocated or self.workers
        for finished, taken in generate(config, samplers, weights, prompts, seed, temperature):
            samples, steps = samples + finished, steps + taken
            # A reward sees the same chunks however many workers there are.
            ready = len(samples) if len(samples) == len(prompts) else len(samples) + 1 - size
            for at in range(len(scoring) * size, ready, size) if self.ranks.is_main else ():
                chunk = [one.with_trunk(None) for one in samples[at : at + size]]
                scoring.append(self.workers.start_scoring(chunk, at // size, step, evaluating))
        if config.has_environment and not evaluating:
            _check_groups(samples, config.group_size)
        seconds, tokens = perf_counter() - began, sum(one.response.length for one in samples)
        timings = {
            "time/rollout": seconds,
            "rollout/tokens_per_second": tokens / seconds,
            "rollout/decode_steps": steps,
            "rollout/preempted": sum(sample.response.preemptions for sample in samples),
            "rollout/fast_path": int(all(sample.response.fast_path for sample in samples)),
        }
        return _Sampled(samples, scoring, timings)


def generate(
    config: Config,
    samplers: Samplers,
    weights: Weights,
    prompts: list[Prompt],
    seed: tuple[int, ...],
    temperature: float,
) -> Iterator[tuple[list[Sample], int]]:
    """Yield the samples chunk by chunk, each chunk with the number of decode steps that it took.

    Chunks go to the samplers round-robin, and a sample's seed is `seed` and its index. So the
    result never depends on which sampler is faster.
    """
    total, count = len(prompts), samplers.sampler_count
    size = min(not_auto(config.rollout.chunk_size), math.ceil(total / count))
    chunks = [range(at, min(at + size, total)) for at in range(0, total, size)]
    shares = [
        [index for chunk in chunks[sampler::count] for index in chunk]
        for sampler in range(min(count, len(chunks)))
    ]
    tasks = _tasks(prompts, seed) if config.env else None
    requests = [
        Request(
            prompts=[prompts[index].ids for index in share],
            seeds=[(*seed, index) for index in share],
            temperature=temperature,
            cache_bytes=int(not_auto(config.rollout.cache_gb) * 2**30 * len(share) / total),
            tasks=tasks and [tasks[index] for index in share],
        )
        for share in shares
    ]
    streams = samplers.start_sampling(weights, requests, size)
    for number, chunk in enumerate(chunks):
        finished = next(streams[number % count])
        pairs = zip(chunk, finished.responses.values(), strict=True)
        yield [_sample(prompts[index], one) for index, one in pairs], finished.decode_steps
    for stream in streams:  # run each to its end, so that its sampler cleans up
        next(stream, None)


def check_episodes(samples: list[Sample]) -> None:
    """Raise after an error in `reset`, or if most episodes failed."""
    episodes = [sample.response.episode for sample in samples]
    failures = [one.failure for one in episodes if one and one.failure]
    for failure in failures:
        if failure.fatal:
            raise EpisodeError(failure.message)
    if 2 * len(failures) > len(samples):
        ((message, _),) = Counter(one.message for one in failures).most_common(1)
        raise EpisodeError(f"{len(failures)} of {len(samples)} episodes failed, most as {message}")
    for episode in episodes:
        if episode and episode.failure and not episode.messages:
            notices.post(f"An episode is left out before its first turn: {episode.failure.cause}")


def _check_groups(samples: list[Sample], size: int) -> None:
    groups = (samples[at : at + size] for at in range(0, len(samples), size))
    prompts = (
        {tuple(one.prompt.ids) for one in group if not one.response.failed} for group in groups
    )
    if any(len(different) > 1 for different in prompts):
        notices.post(
            "`reset` gave the episodes of one group different prompts, so their rewards compare "
            "different problems. Draw the problem from the row, or from the global `random`"
        )


def _tasks(prompts: list[Prompt], seed: tuple[int, ...]) -> list[Task]:
    """A group is one prompt, repeated."""
    tasks: list[Task] = []
    for index, prompt in enumerate(prompts):
        same = index and prompt is prompts[index - 1]
        tasks.append(Task(prompt, (*seed, index), tasks[-1].group_seed if same else (*seed, index)))
    return tasks


def _sample(prompt: Prompt, response: Response) -> Sample:
    if episode := response.episode:  # `reset` may have changed the prompt
        prompt = replace(prompt, content=episode.prompt, ids=episode.prompt_ids)
    return Sample(prompt, response)


def _wait_for_scores(config: Config, sampled: Future[_Sampled], version: int) -> ScoredBatch:
    """The batch is about to be broadcast, so it has no trunk outputs."""
    (samples, scoring, timings), began = sampled.result(), perf_counter()
    scores = joined(config, [wait() for wait in scoring])
    timings = timings | {"time/reward": perf_counter() - began}
    return ScoredBatch([one.with_trunk(None) for one in samples], scores, version, timings)
