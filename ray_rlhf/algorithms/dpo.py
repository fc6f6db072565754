"""DPO (Rafailov et al. 2023)."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.losses import bradley_terry_loss
from ray_rlhf.algorithms.offline import AllGather, OfflineAlgorithm, scored_lengths, sequences_of
from ray_rlhf.records import TrainingExample


class DPO(OfflineAlgorithm):
    """An example's reference log-probs are computed when it is first seen, and then cached."""

    per_token = False
    state_name = "reference"

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        super().__init__(model, forward)
        self.reference: dict[int, list[float]] = {}  # by the example's number
        self.computed: dict[int, list[float]] | None = None  # on this rank, in this batch

    def loss(self, examples: list[TrainingExample]) -> Loss:
        sequences, computed = sequences_of(examples), self.computed
        with nullcontext() if computed is None else self.model.after_reference(sequences) as new:
            logprobs = _pair_sums(self.forward(sequences).logprobs, examples)
        if computed is not None and new is not None:
            for example, pair in zip(examples, _pair_sums(new, examples).tolist(), strict=True):
                computed[example.number] = self.reference.setdefault(example.number, pair)
        reference = logprobs.new_tensor([self.reference[example.number] for example in examples])
        return dpo_loss(logprobs, reference, self.settings.beta)

    @contextmanager
    def batch(self, examples: list[TrainingExample], all_gather: AllGather) -> Iterator[None]:
        """ZeRO-3 needs either all ranks to run the reference, or none."""
        self.computed = None if all(one.number in self.reference for one in examples) else {}
        yield
        for theirs in all_gather(self.computed or {}):
            self.reference.update(theirs)

    def state_dict(self) -> dict[str, Tensor]:
        """Save the cache, because a different batch would round the log-probs differently.

        Held-out examples are left out, since they may change on resuming.
        """
        trained = {number: pair for number, pair in self.reference.items() if number >= 0}
        return {"rows": torch.tensor([*trained]), "logprobs": torch.tensor([*trained.values()])}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        rows, logprobs = tensors["rows"].tolist(), tensors["logprobs"].tolist()
        self.reference = dict(zip(rows, logprobs, strict=True))


def dpo_loss(logprobs: Tensor, reference: Tensor, beta: float) -> Loss:
    """Both are [pairs, 2], chosen first, and summed over each response."""
    return Loss(*bradley_terry_loss(beta * (logprobs - reference)))


def _pair_sums(logprobs: Tensor, examples: list[TrainingExample]) -> Tensor:
    """[tokens] -> [pairs, 2]."""
    return torch.stack([one.sum() for one in logprobs.split(scored_lengths(examples))]).view(-1, 2)
