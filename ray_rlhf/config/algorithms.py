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
    """Passes over a step's samples. auto: PPO 4, others 1."""
    minibatch_size: Count | Auto = "auto"
    """Samples in an update. auto: a quarter of the batch for PPO, else all of it."""
    kl_coef: NonNegative = 0.02
    """The penalty's weight. Raise it if the text degrades."""
    kl_target: Positive | None = None
    """Each step multiplies `kl_coef` by 1 + clip(KL / target - 1, ±0.2) × samples / horizon."""
    kl_horizon: Count = 10_000
    """That horizon, in samples."""
    clip: Positive = 0.2
    """The ratio's lower clip."""
    clip_high: Positive | None = None
    """Its upper clip. null: the same."""
    importance_clip: Annotated[Positive, Field(ge=1)] = 2.0
    """The most weight that a stale token gets."""
    score_clip: Positive | None = None
    """Clip scores to ± this, after any scaling."""
    scale_scores: bool = False
    """Divide by the deviation of all scores so far, after any penalty."""
    missing_eos_penalty: NonNegative = 0.0
    """Taken from the score of a response that was cut off."""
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
    """The value loss's clip."""
    value_coef: NonNegative = 0.1
    """Its weight."""
    critic: Literal["shared", "separate"] = "shared"
    """A value head on the policy's branch, or on an adapter of its own."""
    critic_init: Text | None = None
    """A decoder reward model's run or LoRA adapter, on the same base, to start a separate critic
    from. It may adapt only unfrozen blocks."""
    critic_warmup_steps: Whole = 0
    """Steps in which only the critic moves."""

    @model_validator(mode="after")
    def _init_needs_own_adapter(self) -> Self:
        if self.critic_init and self.critic != "separate":
            raise ValueError("critic_init needs critic: separate")
        return self


class GRPOSettings(OnlineSettings):
    name: Literal["grpo"] = "grpo"
    scale_advantages: bool = True
    """false leaves out the division by the group's deviation."""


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
    """Higher stays nearer the reference."""


class ILQLSettings(MethodSettings):
    learns_from = "scores"

    name: Literal["ilql"] = "ilql"
    tau: Share = 0.7
    """The value's expectile."""
    gamma: Share = 0.99
    """The discount."""
    cql_coef: NonNegative = 0.1
    """The weight of the conservative term."""
    lm_coef: NonNegative = 1.0
    """The weight of the language-model term."""
    loss_beta: NonNegative = 0.0
    """That term is weighted by exp(`loss_beta` × (Q - V))."""
    decode_beta: NonNegative = 1.0
    """The guidance's strength."""
    polyak: Annotated[Positive, Field(le=1)] = 0.1
    """How far the target heads move. trlx's 0.001, every 5 steps, would leave them near zero in a
    run of a few hundred steps."""
    polyak_every: Count = 1
    """Steps between their moves."""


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
