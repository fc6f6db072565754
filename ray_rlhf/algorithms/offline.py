"""The base class of the offline algorithms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ray_rlhf.algorithms.base import Loss
from ray_rlhf.records import Tokens, TrainingExample

AllGather = Callable[[Any], list[Any]]


class OfflineAlgorithm(ABC):
    """A micro-batch of training examples goes in, and a loss for each token or pair comes out.

    `forward` runs `model` on a list of sequences, through DeepSpeed during training.
    """

    per_token = True  # whether the loss is a mean over tokens, or over examples
    state_name = "algorithm"  # the prefix of `state_dict`'s names in a checkpoint

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self.model, self.forward, self.settings = model, forward, model.config.algorithm

    @abstractmethod
    def loss(self, examples: list[TrainingExample]) -> Loss: ...

    def batch(
        self, examples: list[TrainingExample], all_gather: AllGather
    ) -> AbstractContextManager[None]:
        """Every rank enters this around the micro-batches of a whole batch."""
        return nullcontext()

    def after_update(self, step: int) -> None:  # noqa: B027
        """Called after each update of a model with Q heads, with the trained tensors gathered."""

    def state_dict(self) -> dict[str, Tensor]:
        """What the algorithm itself needs for resuming."""
        return {}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:  # noqa: B027
        """The reverse of `state_dict`."""


def sequences_of(examples: list[TrainingExample]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example.sequences]


def scored_lengths(examples: list[TrainingExample]) -> list[int]:
    """For each sequence, the number of tokens that are in the loss."""
    return [len(sequence.scored) for sequence in sequences_of(examples)]
