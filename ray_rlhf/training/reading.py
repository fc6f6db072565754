"""Running a model over many rows: in micro-batches, which the ranks divide."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.config.base import chosen
from ray_rlhf.models.batching import length_mask
from ray_rlhf.models.prefixes import Ids
from ray_rlhf.records import Sample
from ray_rlhf.training.ranks import ALONE, MicroBatch, Ranks
from ray_rlhf.training.trunks import fetch_trunks


@dataclass(frozen=True)
class Reader:
    model: Any
    forward: Callable[..., Any]  # the model itself, or the engine that wraps it
    ranks: Ranks = ALONE

    def micro_batches(
        self, rows: Iterable[int], lengths: Sequence[int], prompts: Sequence[Ids] = ()
    ) -> list[MicroBatch]:
        budget = chosen(self.model.config.learner.micro_batch_tokens)
        return self.ranks.deal(rows, lengths, budget, prompts)

    def sample_batches(self, rows: Iterable[int], samples: list[Sample]) -> list[MicroBatch]:
        """This rank's share of the rows. It gets their trunk outputs from whichever has them."""
        lengths = [len(sample.prompt.ids) + len(sample.response.ids) for sample in samples]
        backbone = self.model.backbone
        prompts = [tuple(one.prompt.ids) for one in samples] if backbone.packs(max(lengths)) else ()
        batches = self.micro_batches(rows, lengths, prompts)
        if self.ranks.count > 1 and (backbone.replays or backbone.seq2seq):
            fetch_trunks(self.ranks, samples, (row for one in batches for row in one.rows))
        return batches

    @torch.no_grad()
    def read(
        self, samples: list[Sample], reference: bool = False, rows: Iterable[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """A policy's log-probs and values for sampled responses, each [samples, length].

        If `rows` are given, the others hold zeros.
        """
        rows = range(len(samples)) if rows is None else rows
        mask = response_mask(samples)
        tables = torch.zeros(2, *mask.shape)
        for part, counts in self.sample_batches(rows, samples):
            outputs = self.forward([samples[row].tokens for row in part], reference=reference)
            if counts:
                place(tables[0], part, mask, outputs.logprobs)
                place(tables[1], part, mask, outputs.values)
        self.ranks.fill_in(tables)
        return tables[0], tables[1]


def response_mask(samples: list[Sample]) -> Tensor:
    return length_mask([len(sample.response.ids) for sample in samples])


def sampled_logprobs(samples: list[Sample]) -> Tensor:
    """[samples, length]: the sampler's own."""
    mask = response_mask(samples)
    values = torch.tensor([value for sample in samples for value in sample.response.logprobs])
    return torch.zeros(mask.shape).masked_scatter(mask, values)


def place(table: Tensor, rows: list[int], mask: Tensor, tokens: Tensor) -> None:
    """Write the per-token values of some rows into a table."""
    table[rows] = table[rows].masked_scatter(mask[rows], tokens.detach().cpu())
