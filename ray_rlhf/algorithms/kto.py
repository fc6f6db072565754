"""KTO (Ethayarajh et al. 2024): learning from single responses that are labelled good or bad."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.offline import Runner, sequences_of
from ray_rlhf.algorithms.reference import ReferenceAlgorithm
from ray_rlhf.config.algorithms import KTOSettings
from ray_rlhf.core.records import Tokens, TrainingExample


class KTO(ReferenceAlgorithm):
    @contextmanager
    def batch(self, examples: list[TrainingExample], runner: Runner) -> Iterator[None]:
        """The baseline is of the whole batch, so it does not depend on micro-batches or ranks."""
        sequences = mismatched(sequences_of(examples), self.model.context)
        self.baseline = max(runner.log_ratios(sequences).mean().item(), 0.0)
        with super().batch(examples, runner):
            yield

    def loss(self, examples: list[TrainingExample]) -> Loss:
        log_ratios = self.log_ratios(examples)[:, 0]
        good = log_ratios.new_tensor([example.reward for example in examples]) > 0
        return kto_loss(log_ratios, good, self.baseline, self.settings)


def kto_loss(log_ratios: Tensor, good: Tensor, baseline: float, settings: KTOSettings) -> Loss:
    """Both tensors are [examples]."""
    sign = torch.where(good, 1.0, -1.0)
    weight = torch.where(good, settings.desirable_weight, settings.undesirable_weight)
    loss = weight * (1 - torch.sigmoid(sign * settings.beta * (log_ratios - baseline)))
    margin = sign * settings.beta * log_ratios
    metrics = {"accuracy": (margin.sign() + 1) / 2, "margin": margin}
    return Loss(loss, metrics | {"baseline": torch.full_like(loss, baseline)})


def mismatched(sequences: list[Tokens], context: int | None) -> list[Tokens]:
    """Each prompt, with the response of the nearest earlier row that has another prompt.

    With images, the prompt is all before the last turn, so that they stay with their placeholders.
    """
    prompts = [own.ids[: own.spans[-1 if own.images else 0][0]] for own in sequences]
    keys = [(prompt, own.images) for prompt, own in zip(prompts, sequences, strict=True)]
    made = []
    for row, prompt in enumerate(prompts):
        earlier = range(row - 1, row - len(prompts), -1)
        other = next((at for at in earlier if keys[at] != keys[row]), row - 1)
        ids = (prompt + sequences[other].ids[len(prompts[other]) :])[:context]
        shift = len(prompt) - len(prompts[other])
        spans = [(start + shift, end + shift) for start, end in sequences[other].spans]
        spans = [
            (start, min(end, len(ids))) for start, end in spans if len(prompt) <= start < len(ids)
        ]
        made.append(Tokens(ids, spans, images=sequences[row].images))
    return made
