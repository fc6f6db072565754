"""Turning prompts into scored samples."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, Self

from ray_rlhf.cluster.workers import Workers
from ray_rlhf.config.base import not_auto
from ray_rlhf.config.settings import Config
from ray_rlhf.config.vllm import vllm_shares_gpus
from ray_rlhf.core import notices
from ray_rlhf.core.errors import EpisodeError
from ray_rlhf.core.records import Metrics, Prompt, Request, Response, Sample, Scores, Task
from ray_rlhf.data.shuffling import Purpose
from ray_rlhf.rewards.outcomes import joined
from ray_rlhf.text.image_marks import readable
from ray_rlhf.training.rank import LearnerRank

_CAUSES_TOLD = 3  # of one batch's failures


@dataclass(frozen=True)
class Draw:
    """What to sample. A sample's random numbers follow from `seed` and its index."""

    prompts: list[Prompt]
    group_size: int  # samples for each prompt
    version: int  # of the weights
    step: int  # as the rewards are told
    seed: tuple[int, ...]
    temperature: float
    evaluating: bool = False
    max_new_tokens: int | None = None  # None: the run's limit

    @classmethod
    def for_step(
        cls, config: Config, prompts: list[Prompt], step: int, version: int, number: int = 0
    ) -> Self:
        """`number` counts a step's draws, as in the further rounds of dynamic sampling."""
        seed: tuple[int, ...] = (config.seed, Purpose.SAMPLE, step)
        if number:
            seed = (config.seed, Purpose.REFILL_SAMPLE, step, number)
        return cls(prompts, config.group_size, version, step, seed, config.rollout.temperature)

    @classmethod
    def for_evaluation(cls, config: Config, prompts: list[Prompt], step: int) -> Self:
        """Every evaluation has the same random numbers, so only the model differs."""
        seed, settings = (config.eval_seed, Purpose.EVALUATE), config.eval
        temperature = not_auto(settings.temperature)
        return cls(prompts, settings.samples_per_prompt, step, step, seed, temperature, True)


@dataclass(frozen=True)
class ScoredBatch:
    samples: list[Sample]
    scores: Scores
    version: int  # of the weights that sampled it
    timings: Metrics


class Sampled(NamedTuple):
    samples: list[Sample]
    timings: Metrics
    scoring: list[Callable[[], Scores]]  # each waits for one chunk's scores


class _InlineExecutor(Executor):
    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(call(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


class Rollouts:
    """Samples and scores on the workers.

    With `max_staleness`, what is submitted is done in background threads while the learner works.
    """

    def __init__(self, config: Config, workers: Workers) -> None:
        self.config, self.workers = config, workers
        overlaps = config.online and config.rollout.max_staleness > 0
        self.shares_gpus = vllm_shares_gpus(config)
        in_turns = workers.ranks_sample or self.shares_gpus
        self.sampling = ThreadPoolExecutor(1) if overlaps and not in_turns else _InlineExecutor()
        self.scoring = ThreadPoolExecutor(1) if overlaps else _InlineExecutor()

    def submit(self, draw: Draw) -> Future[ScoredBatch]:
        """Sample and score. Each chunk is scored while later ones are still being sampled."""
        sampled = self.sampling.submit(self._sample, draw, self._weights(draw), scored=True)
        return self.scoring.submit(self._scored, sampled, draw.version)

    def sample(self, draw: Draw) -> Sampled:
        sampled = self._sample(draw, self._weights(draw), scored=False)
        check_episodes(sampled.samples)
        return sampled

    def score(self, samples: list[Sample], step: int) -> Scores:
        scoring: list[Callable[[], Scores]] = []
        self._start_scoring(scoring, samples, len(samples), step, evaluating=False)
        return self._joined(scoring)

    def close(self) -> None:
        ends_soon = self.workers.cancel()
        for executor in (self.sampling, self.scoring):
            executor.shutdown(wait=ends_soon, cancel_futures=True)

    def _weights(self, draw: Draw) -> Any:
        weights = self.workers.weights(draw.version)
        if self.shares_gpus:
            self.workers.call(LearnerRank.release_memory)
        return weights

    def _sample(self, draw: Draw, weights: Any, scored: bool) -> Sampled:
        began, samples, steps = self.workers.clock(), list[Sample](), 0
        scoring: list[Callable[[], Scores]] = []
        total = len(draw.prompts) * draw.group_size
        for finished, taken in _generate(self.config, self.workers, weights, draw):
            samples, steps = samples + finished, steps + taken
            if scored:
                self._start_scoring(scoring, samples, total, draw.step, draw.evaluating)
        if self.config.env and self.config.env.path and not draw.evaluating:
            _check_groups(samples, draw.group_size)
        seconds = self.workers.clock() - began
        tokens = sum(sample.response.length for sample in samples)
        timings = {
            "time/rollout": seconds,
            "rollout/tokens_per_second": tokens / seconds,
            "rollout/decode_steps": steps,
            "rollout/preempted": sum(sample.response.preemptions for sample in samples),
            "rollout/fast_path": int(all(sample.response.fast_path for sample in samples)),
        }
        return Sampled(samples, timings, scoring)

    def _start_scoring(
        self,
        scoring: list[Callable[[], Scores]],
        samples: list[Sample],
        total: int,
        step: int,
        evaluating: bool,
    ) -> None:
        """Add each chunk that is now full. They do not depend on the number of workers."""
        size = not_auto(self.config.rollout.chunk_size)
        ready = total if len(samples) == total else len(samples) + 1 - size
        for start in range(len(scoring) * size, ready, size):
            chunk = [sample.with_trunk(None) for sample in samples[start : start + size]]
            scoring.append(self.workers.start_scoring(chunk, start // size, step, evaluating))

    def _scored(self, sampled: Future[Sampled], version: int) -> ScoredBatch:
        (samples, timings, scoring), began = sampled.result(), perf_counter()
        check_episodes(samples)
        scores = self._joined(scoring)
        timings = timings | {"time/reward": perf_counter() - began}
        return ScoredBatch(samples, scores, version, timings)

    def _joined(self, scoring: list[Callable[[], Scores]]) -> Scores:
        scores = joined(self.config, [wait() for wait in scoring])
        for cause in list(dict.fromkeys(filter(None, scores.failures)))[:_CAUSES_TOLD]:
            notices.post(f"Some samples rank last, as {cause}; `reward/failed` counts them")
        return scores


def _generate(
    config: Config, workers: Workers, weights: Any, draw: Draw
) -> Iterator[tuple[list[Sample], int]]:
    """Yield the samples chunk by chunk, each chunk with the number of decode steps that it took.

    Chunks go to the samplers round-robin, so the result never depends on which is faster.
    """
    prompts, seed = [prompt for prompt in draw.prompts for _ in range(draw.group_size)], draw.seed
    total, count = len(prompts), workers.sampler_count
    size = min(not_auto(config.rollout.chunk_size), math.ceil(total / count))
    chunks = [range(at, min(at + size, total)) for at in range(0, total, size)]
    shares = [
        [index for chunk in chunks[sampler::count] for index in chunk]
        for sampler in range(min(count, len(chunks)))
    ]
    tasks = _tasks(prompts, seed) if config.env else None
    has_images = any(prompt.images for prompt in draw.prompts)
    requests = [
        Request(
            prompts=[prompts[index].ids for index in share],
            seeds=[(*seed, index) for index in share],
            temperature=draw.temperature,
            cache_bytes=int(not_auto(config.rollout.cache_gb) * 2**30 * len(share) / total),
            tasks=tasks and [tasks[index] for index in share],
            max_new_tokens=draw.max_new_tokens,
            images=[prompts[index].images for index in share] if has_images else None,
        )
        for share in shares
    ]
    streams = workers.start_sampling(weights, requests, size)
    for number, chunk in enumerate(chunks):
        finished = next(streams[number % count])
        pairs = zip(chunk, finished.responses.values(), strict=True)
        yield (
            [_sample(prompts[index], response) for index, response in pairs],
            finished.decode_steps,
        )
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
        {tuple(sample.prompt.ids) for sample in group if not sample.response.failed}
        for group in groups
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
        content = readable(episode.prompt) if prompt.images else episode.prompt
        prompt = replace(prompt, content=content, ids=episode.prompt_ids)
    return Sample(prompt, response)
