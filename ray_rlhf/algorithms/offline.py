"""The base class of the offline algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.algorithms.state import Stateful
from ray_rlhf.core.records import Tokens, TrainingExample


class Runner(Protocol):
    """Work that all the ranks do together."""

    @property
    def ranks(self) -> Any: ...

    def log_ratios(self, sequences: list[Tokens]) -> Tensor:
        """[sequences]: the policy's log-prob of each response, less the reference's."""


class OfflineAlgorithm(Stateful, ABC):
    """A micro-batch of training examples goes in, and a loss for each token or example comes out.

    `forward` runs `model` on a list of sequences, through DeepSpeed during training.
    """

    trains_on = "responses"  # for a user's class; or "pairs", "labels" or "scores"
    per_token = True  # whether the loss is a mean over tokens, or over examples

    def __init__(self, settings: Any, model: Any, forward: Callable[..., Any], **args: Any) -> None:
        super().__init__(**args)
        self.settings, self.model, self.forward = settings, model, forward

    @abstractmethod
    def loss(self, examples: list[TrainingExample]) -> Loss | Tensor: ...

    def token_logprobs(self, examples: list[TrainingExample], reference: bool = False) -> Tensor:
        """[tokens]: the log-probs of all the scored tokens, in order."""
        with torch.no_grad() if reference else nullcontext():
            return self.forward(sequences_of(examples), reference=reference).logprobs

    def logprobs(self, examples: list[TrainingExample], reference: bool = False) -> Tensor:
        """[examples, sequences]: the log-prob of each response. In a pair, chosen is first."""
        return sequence_sums(self.token_logprobs(examples, reference), examples)

    def batch(
        self, examples: list[TrainingExample], runner: Runner
    ) -> AbstractContextManager[None]:
        """Every rank enters this around the micro-batches of a whole batch."""
        return nullcontext()

    def after_update(self, step: int) -> None:
        """Called after each update of a model with Q heads, with the trained tensors gathered."""


def sequences_of(examples: list[TrainingExample]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example.sequences]


def scored_lengths(examples: list[TrainingExample]) -> list[int]:
    """For each sequence, the number of tokens that are in the loss."""
    return [len(sequence.scored) for sequence in sequences_of(examples)]


def sequence_sums(per_token: Tensor, examples: list[TrainingExample]) -> Tensor:
    """[tokens] -> [examples, sequences]."""
    sums = [sequence.sum() for sequence in per_token.split(scored_lengths(examples))]
    return torch.stack(sums).view(len(examples), -1)
