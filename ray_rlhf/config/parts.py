"""The adapters and heads that an algorithm declares, beyond the policy's own adapter."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AdapterSource:
    """A stored adapter. `setting` is the one that named it, for error messages."""

    name: str
    revision: str | None
    setting: str


@dataclass(frozen=True)
class Critic:
    """A value head. A `separate` one has an adapter of its own, which may start from `init`."""

    separate: bool = False
    init: AdapterSource | None = None


@dataclass(frozen=True)
class Parts:
    """What the model has. The default is a language model with one new adapter."""

    critic: Critic | None = None
    teacher: AdapterSource | None = None  # a frozen adapter on the same base
    score_head: bool = False  # the model gives one score for a sequence, and writes no text
    q_heads: bool = False
    q_guidance: float = 0.0  # the weight of the Q heads' advantages in the sampler's logits
    token_embeddings: bool = False  # those of the new and the untrained tokens train too
    continues_adapter: bool = False  # `model.adapter` trains, in place of a new adapter
