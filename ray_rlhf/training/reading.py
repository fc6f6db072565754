"""A policy's log-probs and values for sampled responses, as [samples, length] tables."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ray_rlhf.config.base import chosen
from ray_rlhf.config.settings import Config
from ray_rlhf.models.batching import length_mask, pack
from ray_rlhf.models.policy import Policy
from ray_rlhf.records import Sample


@torch.no_grad()
def read(policy: Policy, samples: list[Sample], reference: bool = False) -> tuple[Tensor, Tensor]:
    mask = response_mask(samples)
    logprobs, values = torch.zeros(mask.shape), torch.zeros(mask.shape)
    for part in micro_batches(policy.config, samples, range(len(samples))):
        outputs = policy.forward([samples[row].tokens for row in part], reference=reference)
        place(logprobs, part, mask, outputs.logprobs)
        place(values, part, mask, outputs.values)
    return logprobs, values


def micro_batches(config: Config, samples: list[Sample], rows: Iterable[int]) -> list[list[int]]:
    lengths = [len(sample.prompt.ids) + len(sample.response.ids) for sample in samples]
    return pack(rows, lengths, chosen(config.learner.micro_batch_tokens))


def response_mask(samples: list[Sample]) -> Tensor:
    return length_mask([len(sample.response.ids) for sample in samples])


def place(table: Tensor, rows: list[int], mask: Tensor, tokens: Tensor) -> None:
    """Write the per-token values of some rows into a table."""
    table[rows] = table[rows].masked_scatter(mask[rows], tokens.detach().cpu())
