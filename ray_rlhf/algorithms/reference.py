"""The base class of the offline algorithms that compare the policy with its reference."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ray_rlhf.algorithms.offline import OfflineAlgorithm, Runner, sequence_sums, sequences_of
from ray_rlhf.core.records import TrainingExample


class ReferenceAlgorithm(OfflineAlgorithm):
    """An example's reference log-probs are computed when it is first seen, and then cached."""

    per_token = False
    state_name = "reference"

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.reference: dict[int, list[float]] = {}  # by the example's number
        self.computed: dict[int, list[float]] | None = None  # on this rank, in this batch

    def log_ratios(self, examples: list[TrainingExample]) -> Tensor:
        """[examples, sequences]: the policy's log-prob of each response, less the reference's."""
        sequences, computed = sequences_of(examples), self.computed
        with nullcontext() if computed is None else self.model.after_reference(sequences) as new:
            logprobs = self.logprobs(examples)
        if computed is not None and new is not None:
            for example, own in zip(examples, sequence_sums(new, examples).tolist(), strict=True):
                computed[example.number] = self.reference.setdefault(example.number, own)
        return logprobs - logprobs.new_tensor([self.reference[one.number] for one in examples])

    @contextmanager
    def batch(self, examples: list[TrainingExample], runner: Runner) -> Iterator[None]:
        """ZeRO-3 needs either all ranks to run the reference, or none."""
        self.computed = (
            None if all(example.number in self.reference for example in examples) else {}
        )
        yield
        for theirs in runner.ranks.all_gather(self.computed or {}):
            self.reference.update(theirs)

    def state_dict(self) -> dict[str, Tensor]:
        """Save the cache, because a different batch would round the log-probs differently.

        Held-out examples are left out, since they may change on resuming.
        """
        trained = {number: own for number, own in self.reference.items() if number >= 0}
        return {"rows": torch.tensor([*trained]), "logprobs": torch.tensor([*trained.values()])}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        rows, logprobs = state["rows"].tolist(), state["logprobs"].tolist()
        self.reference = dict(zip(rows, logprobs, strict=True))
