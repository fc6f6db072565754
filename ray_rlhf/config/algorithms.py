"""Settings of the algorithms, told apart by `name`."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Settings, Share, Text, Whole


class MethodSettings(Settings):
    auto_group: ClassVar[int] = 1
    auto_lora_rate: ClassVar[float] = 3e-4
    # What a row must hold beside its prompt.
    learns_from: ClassVar[Literal["prompts", "responses", "pairs", "scores"]]

    name: str


class OnlineSettings(MethodSettings):
    auto_epochs: ClassVar[int] = 1
    auto_minibatches: ClassVar[int] = 1
    smallest_group: ClassVar[int] = 2
    auto_group = 8
    learns_from = "prompts"

    epochs: Count | Auto = "auto"
    minibatch_size: Count | Auto = "auto"
    kl_coef: NonNegative = 0.02
    kl_target: Positive | None = None
    kl_horizon: Count = 10_000
    clip: Positive = 0.2
    clip_high: Positive | None = None
    importance_clip: Annotated[Positive, Field(ge=1)] = 2.0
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


class SFTSettings(MethodSettings):
    learns_from = "responses"

    name: Literal["sft"] = "sft"
    continue_adapter: bool = False


class RewardModelSettings(MethodSettings):
    learns_from = "pairs"

    name: Literal["reward_model"] = "reward_model"
    center_coef: NonNegative = 0.01


class DPOSettings(MethodSettings):
    auto_lora_rate = 1e-4
    learns_from = "pairs"

    name: Literal["dpo"] = "dpo"
    beta: Positive = 0.1


class ILQLSettings(MethodSettings):
    learns_from = "scores"

    name: Literal["ilql"] = "ilql"
    tau: Share = 0.7
    gamma: Share = 0.99
    cql_coef: NonNegative = 0.1
    lm_coef: NonNegative = 1.0
    loss_beta: NonNegative = 0.0
    decode_beta: NonNegative = 1.0
    polyak: Annotated[Positive, Field(le=1)] = 0.1
    polyak_every: Count = 1


AlgorithmSettings = Annotated[
    PPOSettings
    | GRPOSettings
    | RLOOSettings
    | SFTSettings
    | RewardModelSettings
    | DPOSettings
    | ILQLSettings,
    Field(discriminator="name"),
]
