"""DPO (Rafailov et al. 2023), with each row's reference computed once."""

from contextlib import nullcontext

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.preferences import dpo_loss
from ray_rlhf.records import Lesson, Metrics
from ray_rlhf.training.objectives.base import Learning, Objective, scored_lengths, sequences_of
from ray_rlhf.training.reading import Reader
from ray_rlhf.training.state import State


class DPO(Objective):
    per_token = False

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader)
        self.reference: dict[int, list[float]] = {}  # by lesson, from the first time it is met
        self.fresh: dict[int, list[float]] | None = None  # while lessons with new ones are read

    def means(self, lessons: list[Lesson], learning: Learning | None = None) -> Metrics:
        """All ranks run the reference or none does, as ZeRO-3 needs."""
        self.fresh = None if all(one.number in self.reference for one in lessons) else {}
        means = super().means(lessons, learning)
        for theirs in self.reader.ranks.from_all(self.fresh or {}):
            self.reference.update(theirs)
        return means

    def save(self, state: State) -> None:
        """Computed again in other company, they would round otherwise. Held-out rows may change."""
        trained = {number: pair for number, pair in self.reference.items() if number >= 0}
        rows, logprobs = torch.tensor([*trained]), torch.tensor([*trained.values()])
        state.put("reference", {"rows": rows, "logprobs": logprobs})

    def restore(self, state: State) -> None:
        rows, logprobs = (state.get("reference")[name].tolist() for name in ("rows", "logprobs"))
        self.reference = dict(zip(rows, logprobs, strict=True))

    def loss(self, lessons: list[Lesson]) -> Loss:
        sequences, fresh = sequences_of(lessons), self.fresh
        with nullcontext() if fresh is None else self.model.after_reference(sequences) as computed:
            logprobs = _pair_sums(self.forward(sequences).logprobs, lessons)
        if fresh is not None and computed is not None:
            for lesson, pair in zip(lessons, _pair_sums(computed, lessons).tolist(), strict=True):
                fresh[lesson.number] = self.reference.setdefault(lesson.number, pair)
        reference = logprobs.new_tensor([self.reference[lesson.number] for lesson in lessons])
        return dpo_loss(logprobs, reference, self.settings.beta)


def _pair_sums(logprobs: Tensor, lessons: list[Lesson]) -> Tensor:
    """[tokens] -> [pairs, 2]."""
    return torch.stack([one.sum() for one in logprobs.split(scored_lengths(lessons))]).view(-1, 2)
