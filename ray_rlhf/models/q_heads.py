"""Q-learning's heads: a value function, two Q functions over the vocabulary, and targets."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ray_rlhf.core.records import QValues
from ray_rlhf.models.logprobs import token_logprobs


class QHeads(nn.Module):
    """Q(state, token) = level(state) + direction(state) · the token's frozen output embedding.

    So a head's size does not grow with the vocabulary, and tokens that are alike learn together.
    """

    centre: Tensor
    spread: Tensor
    reward_moments: Tensor

    def __init__(self, table: Tensor, seed: int) -> None:
        super().__init__()
        self._table = (table,)  # in a tuple, so that it does not become this module's parameter
        width = table.shape[1]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            self.value = _Head(width, 1)
            self.q = nn.ModuleList(_Head(width, 1 + width) for _ in range(2))
        self.targets = deepcopy(self.q).requires_grad_(False)
        self.register_buffer("centre", table.mean(0, dtype=torch.float32))
        self.register_buffer("spread", table.float().var(0).sum().sqrt())
        self.register_buffer("reward_moments", torch.tensor([0.0, 1.0]))

    def learned(self) -> dict[str, nn.Parameter]:
        return {n: p for n, p in self.named_parameters() if not n.startswith("targets.")}

    def forward(self, hidden: Tensor, tokens: Tensor) -> QValues:
        """hidden [n, width], and the tokens [n] that were written there."""
        state = hidden.float()
        taken = (self._table[0][tokens].float() - self.centre) / self.spread
        outputs = [head(state) for head in self.q]
        with torch.no_grad():
            targets = torch.stack([_q_of_tokens(head(state), taken) for head in self.targets])
        return QValues(
            q=torch.stack([_q_of_tokens(output, taken) for output in outputs]),
            q_logprobs=torch.stack(
                [
                    token_logprobs(self._q_over_vocabulary, out[:, 1:], tokens, 1.0)
                    for out in outputs
                ]
            ),
            target=targets.amin(0),
            value=self.value(state)[:, 0],
        )

    def advantages(self, hidden: Tensor) -> Tensor:
        """[n, width] -> [n, vocabulary]: the smaller target Q, less the value."""
        state = hidden.float()
        first, second = (
            out[:, :1] + self._q_over_vocabulary(out[:, 1:])
            for out in (h(state) for h in self.targets)
        )
        return torch.minimum(first, second) - self.value(state)

    @torch.no_grad()
    def update_targets(self, rate: float) -> None:
        for target, learned in zip(self.targets.parameters(), self.q.parameters(), strict=True):
            target.lerp_(learned, rate)

    def _q_over_vocabulary(self, direction: Tensor) -> Tensor:
        table, direction = self._table[0], direction / self.spread
        return (direction.to(table.dtype) @ table.T).float() - (direction @ self.centre)[:, None]


class _Head(nn.Module):
    """A two-layer MLP whose output starts at zero, so that decoding starts unguided."""

    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(width, width), nn.Linear(width, outputs)
        nn.init.zeros_(self.last.weight)
        nn.init.zeros_(self.last.bias)
        # An Adam step moves the output in proportion to the width, so scale the inputs down.
        self.scale = min(1.0, 128 / width)

    def forward(self, state: Tensor) -> Tensor:
        # Some models' states have a few huge components, which would swamp the rest.
        inner = self.first(nn.functional.layer_norm(state.asinh(), state.shape[-1:]))
        return self.last(self.scale * nn.functional.gelu(inner))


def _q_of_tokens(output: Tensor, taken: Tensor) -> Tensor:
    return output[:, 0] + (output[:, 1:] * taken).sum(1)
