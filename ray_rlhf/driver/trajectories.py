"""The samples that a user's own loop holds, and how they become a step's batch again."""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Real
from typing import Any

import torch

from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.input_limits import SCORE
from ray_rlhf.core.records import (
    Episode,
    Messages,
    Metrics,
    Prompt,
    Response,
    Sample,
    SampledSequence,
    Scores,
    Tokens,
)
from ray_rlhf.data.items import as_messages
from ray_rlhf.rewards.outcomes import joined, summed


@dataclass(frozen=True, eq=False)
class Origin:
    """One call of `Trainer.sample`."""

    trainer: str
    step: int  # how many steps the weights had taken
    group_size: int
    timings: Metrics


@dataclass(eq=False, repr=False)
class Trajectory:
    """One sampled response, or one episode."""

    _sample: Sample
    _origin: Origin
    _index: int  # among the samples of its origin
    _scored: tuple["Scored", int] | None = None  # its latest scores, and its row

    @property
    def prompt(self) -> str | Messages:
        return self._sample.prompt.content

    @property
    def text(self) -> str:
        """The response; of an episode, its last turn."""
        return self._sample.response.text

    @property
    def messages(self) -> Messages:
        """All the turns after the prompt."""
        episode = self._sample.response.episode
        return episode.messages if episode else [{"role": "assistant", "content": self.text}]

    @property
    def prompt_ids(self) -> list[int]:
        return list(self._sample.prompt.ids)

    @property
    def response_ids(self) -> list[int]:
        """All that follows the prompt, with an episode's observations."""
        return list(self._sample.response.ids)

    @property
    def logprobs(self) -> list[float]:
        """The sampler's, for each token that the policy wrote."""
        return list(self._sample.response.logprobs)

    @property
    def sequences(self) -> list[SampledSequence]:
        """Each context that the policy wrote in. Only an agent's episode may have several."""
        prompt, response = self._sample.prompt, self._sample.response
        if response.episode and response.episode.sequences:
            return deepcopy(response.episode.sequences)
        messages = as_messages(prompt.content) + self.messages
        parts = prompt.ids, response.ids, response.spans, response.logprobs, messages, response.kept
        return [deepcopy(SampledSequence(*parts, prompt.images))]

    @property
    def ended(self) -> bool:
        """False if the response was cut off."""
        return self._sample.response.ended

    @property
    def columns(self) -> dict[str, Any]:
        """Those of the prompt's row. If it has images, `images` holds them as PIL images."""
        prompt = self._sample.prompt
        if not prompt.images:
            return prompt.columns
        return prompt.columns | {"images": [image.open() for image in prompt.images]}

    @property
    def failure(self) -> str | None:
        """Why its episode failed, or a reward when it was last scored. None if neither did."""
        if self._scored:
            scored, row = self._scored
            if cause := scored.scores.failures[row]:
                return cause
        episode = self._sample.response.episode
        return episode.failure.cause if episode and episode.failure else None

    def __repr__(self) -> str:
        return f"Trajectory(prompt={self.prompt!r}, text={self.text!r}, ended={self.ended})"


@dataclass(frozen=True, eq=False)
class Scored:
    """One call of `Trainer.score`."""

    samples: list[Sample]
    scores: Scores
    group_size: int

    @classmethod
    def joined(cls, config: Config, calls: Sequence["Scored"]) -> "Scored":
        if len(calls) == 1:
            return calls[0]
        samples = [sample for call in calls for sample in call.samples]
        size = math.gcd(*(call.group_size for call in calls))
        return cls(samples, joined(config, [call.scores for call in calls]), size)


def group_size_of(samples: Sequence[Trajectory]) -> int | None:
    """How many adjacent samples are of one prompt. None if that varies."""
    groups = groupby(samples, lambda each: (each._origin, each._index // each._origin.group_size))
    sizes = {len(list(group)) for _, group in groups}
    return sizes.pop() if len(sizes) == 1 else None


def scores_of(config: Config, samples: Sequence[Trajectory], totals: list[float | None]) -> Scores:
    """The user's totals, with what the rewards said of each sample. A failure still ranks last."""
    pairs = zip(samples, totals, strict=True)
    failures = [None if total is None else sample.failure for sample, total in pairs]
    rows = [sample._scored for sample in samples if sample._scored]
    if len(rows) < len(samples):
        return Scores(totals, {"given": totals}, {}, failures=failures)
    names = rows[0][0].scores.outcomes
    outcomes = {name: [each.scores.outcomes[name][row] for each, row in rows] for name in names}
    teacher = [each.scores.teacher[row] for each, row in rows if each.scores.teacher]
    calls = dict.fromkeys(each for each, _ in rows)
    measures: dict[str, list[float]] = {}
    for name, values in (pair for each in calls for pair in each.scores.measures.items()):
        measures.setdefault(name, []).extend(values)
    scores = summed(config, outcomes, len(samples))
    return replace(scores, total=totals, failures=failures, teacher=teacher, measures=measures)


def checked_scores(scores: Any, count: int) -> list[float | None]:
    values = _one_for_each(scores, count, "scores")
    return [None if x is None else _number(x, f"scores[{row}]") for row, x in enumerate(values)]


def token_weights(weights: Any, samples: list[Sample]) -> list[list[float]]:
    """A weight for each of the policy's tokens, from one for each sample or for each token."""
    given = [1.0] * len(samples) if weights is None else weights
    found = []
    for row, weight in enumerate(_one_for_each(given, len(samples), "weights")):
        name, tokens = f"weights[{row}]", samples[row].response.length
        if not isinstance(weight, list | tuple):
            found.append([_number(weight, name)] * tokens)
        elif len(weight) == tokens:
            found.append([_number(_plain(each), name) for each in weight])
        else:
            raise InputError(
                f"{name} has {len(weight)} numbers, but its sample has {tokens} tokens"
            )
    return found


def loss_as_weights(
    loss: Callable[[list[torch.Tensor]], Any], logprobs: list[list[float]]
) -> tuple[float, list[list[float]]]:
    """The loss's value, and the weights that give its gradient by the chain rule."""
    leaves = [torch.tensor(row, requires_grad=True) for row in logprobs]
    with torch.enable_grad():
        value = loss(list(leaves))
    if not isinstance(value, torch.Tensor) or value.numel() != 1:
        found = f"shape {list(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
        raise InputError(f"the loss should return a tensor with one number, not {found:.80}")
    gradients: Sequence[torch.Tensor | None] = ()
    if value.requires_grad:
        gradients = torch.autograd.grad(value, leaves, allow_unused=True)
    if all(gradient is None for gradient in gradients):
        raise InputError("the loss does not depend on the log-probs, so it has no gradient")
    weights = [
        torch.zeros_like(leaf) if gradient is None else -gradient
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]
    if not torch.cat([value.detach().cpu().flatten(), *weights]).isfinite().all():
        raise InputError("the loss or its gradient is not finite")
    return value.item(), [row.tolist() for row in weights]


def as_sample(tokens: Tokens) -> Sample:
    """A row's tokens as a prompt and a response, whose spans are those that are in the loss."""
    start = tokens.spans[0][0]
    prompt, spans = tokens.ids[:start], [(a - start, b - start) for a, b in tokens.spans]
    response = Response(tokens.ids[start:], [], "", True, episode=Episode(prompt, "", spans))
    return Sample(Prompt("", prompt, images=tokens.images), response)


def _one_for_each(values: Any, count: int, name: str) -> list[Any]:
    if not isinstance(values := _plain(values), list | tuple):
        raise InputError(f"{name} should be a list with one for each sample, not {values!r:.80}")
    if len(values) != count:
        raise InputError(f"there are {len(values)} {name} for {count} samples")
    return list(map(_plain, values))


def _plain(value: Any) -> Any:
    """Tensors and arrays become lists or numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any, name: str) -> float:
    if not (isinstance(value, Real) and abs(float(value)) <= SCORE.most):
        raise InputError(f"{name} is {value!r:.80}; it should be a number within ±{SCORE.most:g}")
    return float(value)
