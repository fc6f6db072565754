"""A response while it is being sampled, and when it ends."""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import isnan

import numpy as np
from torch import Tensor

from ray_rlhf.errors import RunError
from ray_rlhf.rollout.detokenizer import Detokenizer


@dataclass(eq=False)
class Row:
    index: int  # in the request
    prompt: list[int]
    context: list[int]  # the tokens that its text continues; empty for a seq2seq model
    uniforms: np.ndarray  # a random number for each token that it may write
    keeps_trunk: bool
    limit: int  # the decoder stops at this many tokens
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    ended: bool = False
    # In an episode, `ids` has the observations too, and the row keeps its pages between turns.
    multi_turn: bool = False
    turn_start: int = 0
    # The trunk's output, in pieces of [positions, width].
    prompt_trunk: tuple[Tensor, ...] = ()
    response_trunk: list[Tensor] = field(default_factory=list)
    encoded: Tensor | None = None

    @property
    def room(self) -> int:
        """How many more tokens it may write."""
        return 0 if self.ended else self.limit - len(self.ids)

    def begin_turn(self, observation: list[int], room: int) -> None:
        self.ids += observation
        self.turn_start, self.limit, self.ended = len(self.ids), len(self.ids) + room, False


@dataclass(frozen=True)
class StopCriteria:
    end_tokens: Collection[int]
    detokenizer: Detokenizer

    def append(self, row: Row, token: int, logprob: float) -> None:
        """Add a token to the row, and end it at an end token or a stop string."""
        if isnan(logprob):
            raise RunError("the policy's logits are not finite; lower train.learning_rate")
        row.ids.append(token)
        row.logprobs.append(logprob)
        row.ended = token in self.end_tokens or (
            bool(self.detokenizer.stop)
            and self.detokenizer.stopped(row.context, row.ids[row.turn_start :])
        )
