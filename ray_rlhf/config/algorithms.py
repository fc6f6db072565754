"""Settings of the algorithms, told apart by `name`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Settings, Share, Text, Whole


class OnlineSettings(Settings):
    auto_epochs: ClassVar[int] = 1
    auto_minibatches: ClassVar[int] = 1
    auto_group: ClassVar[int] = 8
    smallest_group: ClassVar[int] = 2

    name: str
    epochs: Count | Auto = "auto"
    minibatch_size: Count | Auto = "auto"
    kl_coef: NonNegative = 0.02
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000
    clip: Positive = 0.2
    clip_high: Positive | None = None
    score_clip: Positive | None = None
    scale_scores: bool = False
    missing_eos_penalty: NonNegative = 0.0
    mask_truncated: bool = False


class PPOSettings(OnlineSettings):
    auto_epochs = 4
    auto_minibatches = 4
    auto_group = 1
    smallest_group = 1

    name: Literal["ppo"] = "ppo"
    gamma: Share = 1.0
    lam: Share = 0.95
    value_clip: Positive = 0.2
    value_coef: NonNegative = 0.1
    critic: Literal["shared", "separate"] = "shared"
    critic_init: Text | None = None
    critic_warmup_steps: Whole = 0

    @model_validator(mode="after")
    def _init_needs_own_adapter(self) -> Self:
        if self.critic_init and self.critic != "separate":
            raise ValueError("critic_init needs critic: separate")
        return self


class GRPOSettings(OnlineSettings):
    name: Literal["grpo"] = "grpo"
    scale_advantages: bool = True


class RLOOSettings(OnlineSettings):
    name: Literal["rloo"] = "rloo"


AlgorithmSettings = Annotated[
    PPOSettings | GRPOSettings | RLOOSettings, Field(discriminator="name")
]
