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
    """Epochs over each step's samples. auto: 4 for PPO, else 1."""
    minibatch_size: Count | Auto = "auto"
    """Samples in each optimiser update. auto: a quarter of the batch for PPO, else all of it."""
    kl_coef: NonNegative = 0.02
    """The coefficient of the KL penalty. Raise it if the text degrades."""
    kl_target: Positive | None = None
    """Adapt `kl_coef` towards this KL: each step multiplies it by 1 + clip(KL / target - 1, ±0.2) ×
    samples / `kl_horizon`."""
    kl_horizon: Count = 10_000
    """The horizon of that adaptation, in samples."""
    clip: Positive = 0.2
    """The probability ratio is clipped below at 1 - `clip`."""
    clip_high: Positive | None = None
    """It is clipped above at 1 + `clip_high`. null: the same as `clip`."""
    importance_clip: Annotated[Positive, Field(ge=1)] = 2.0
    """The largest importance weight of an off-policy token, with `rollout.max_staleness`."""
    score_clip: Positive | None = None
    """Clip scores to ± this, after any scaling."""
    scale_scores: bool = False
    """Divide scores by the standard deviation of all scores so far, after any penalty."""
    missing_eos_penalty: NonNegative = 0.0
    """Subtracted from the score of a response that was cut off."""
    mask_truncated: bool = False
    """Responses that were cut off count in baselines, but not in the loss."""


class PPOSettings(OnlineSettings):
    auto_epochs = 4
    auto_minibatches = 4
    auto_group = 1
    smallest_group = 1

    name: Literal["ppo"] = "ppo"
    gamma: Share = 1.0
    """GAE's discount."""
    lam: Share = 0.95
    """GAE's λ."""
    value_clip: Positive = 0.2
    """The clip range of the value loss."""
    value_coef: NonNegative = 0.1
    """The weight of the value loss."""
    critic: Literal["shared", "separate"] = "shared"
    """`shared` puts a value head on the policy's adapter; `separate` gives the critic an adapter of
    its own."""
    critic_init: Text | None = None
    """A decoder reward model's run or LoRA adapter, on the same base, to start a separate critic
    from. It may adapt only unfrozen blocks."""
    critic_warmup_steps: Whole = 0
    """Steps in which only the critic trains."""

    @model_validator(mode="after")
    def _init_needs_own_adapter(self) -> Self:
        if self.critic_init and self.critic != "separate":
            raise ValueError("critic_init needs critic: separate")
        return self


class GRPOSettings(OnlineSettings):
    name: Literal["grpo"] = "grpo"
    scale_advantages: bool = True
    """Divide advantages by their group's standard deviation."""


class RLOOSettings(OnlineSettings):
    name: Literal["rloo"] = "rloo"


class SFTSettings(MethodSettings):
    learns_from = "responses"

    name: Literal["sft"] = "sft"
    continue_adapter: bool = False
    """Train `model.adapter` itself, with its own rank and targets, in the unfrozen blocks.
    Otherwise it stays frozen under a new one."""


class RewardModelSettings(MethodSettings):
    learns_from = "pairs"

    name: Literal["reward_model"] = "reward_model"
    center_coef: NonNegative = 0.01
    """The weight of (chosen + rejected)², which keeps scores near zero."""


class DPOSettings(MethodSettings):
    auto_lora_rate = 1e-4
    learns_from = "pairs"

    name: Literal["dpo"] = "dpo"
    beta: Positive = 0.1
    """DPO's β. A higher one stays closer to the reference."""


class ILQLSettings(MethodSettings):
    learns_from = "scores"

    name: Literal["ilql"] = "ilql"
    tau: Share = 0.7
    """The expectile of the value loss."""
    gamma: Share = 0.99
    """The discount."""
    cql_coef: NonNegative = 0.1
    """The weight of the conservative term."""
    lm_coef: NonNegative = 1.0
    """The weight of the language-model term."""
    loss_beta: NonNegative = 0.0
    """Each token of that term is weighted by exp(`loss_beta` × (Q - V))."""
    decode_beta: NonNegative = 1.0
    """The strength of the guidance by Q - V when decoding."""
    polyak: Annotated[Positive, Field(le=1)] = 0.1
    """The Polyak rate of the target Q heads. trlx's 0.001, every 5 steps, would leave them near
    zero in a run of a few hundred steps."""
    polyak_every: Count = 1
    """Steps between updates of the target Q heads."""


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
