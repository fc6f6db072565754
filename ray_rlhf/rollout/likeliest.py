"""The likeliest tokens at each position, for the rows that ask for them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ray_rlhf.rollout.rows import Likeliest, Row


class LikeliestTokens:
    """For one batch, between two host syncs. It does nothing unless a row has `top_logprobs`."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        asking = [number for number, row in enumerate(rows) if row.top_logprobs is not None]
        self.rows = [rows[number] for number in asking]
        self.numbers = torch.tensor(asking, device=device) if asking else None
        self.most = max((row.top_logprobs or 0 for row in self.rows), default=0)
        self.steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def note(self, logits: Tensor, drawn: Tensor) -> None:
        """Call after each step's draw. It never reads from the device."""
        if self.numbers is not None:
            logprobs = logits[self.numbers].log_softmax(1, dtype=torch.float32)
            chosen = logprobs.gather(1, drawn[self.numbers, None])[:, 0]
            top = logprobs.topk(min(self.most, logprobs.shape[1]))
            self.steps.append((chosen, top.indices, top.values))

    def store(self) -> None:
        """Call before the rows get their tokens. A row that ends early keeps spare entries."""
        columns = [torch.stack(column, 1).tolist() for column in zip(*self.steps, strict=True)]
        for row, *own in zip(self.rows, *columns, strict=True):
            row.likeliest[len(row.logprobs) :] = [
                Likeliest(chosen, ids[: row.top_logprobs], logprobs[: row.top_logprobs])
                for chosen, ids, logprobs in zip(*own, strict=True)
            ]
