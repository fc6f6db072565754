"""Settings of the algorithms, told apart by `name`."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from ray_rlhf.config.base import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Quantization,
    Settings,
    Share,
    Text,
    Whole,
)
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.parts import AdapterSource, Critic, Parts
from ray_rlhf.config.user_code import Arguments, CodePath, UserCode
from ray_rlhf.core.errors import InputError

OfflineRows = Literal["responses", "pairs", "labels", "scores"]
Aggregation = Literal["token", "sequence", "constant"]
# Published methods that are settings of one of our algorithms.
PRESETS = {
    "dapo": "name: grpo, clip_high: 0.28, kl_coef: 0, dynamic_sampling: true, overlong_tokens: N",
    "dr_grpo": "name: grpo, scale_advantages: false, aggregation: constant, kl_coef: 0",
    "gspo": "name: grpo, loss: gspo, clip: 3e-4, clip_high: 4e-4, aggregation: sequence, epochs: 2",
    "cispo": "name: grpo, loss: cispo, epochs: 2",
    "sapo": "name: grpo, loss: sapo, aggregation: sequence, epochs: 2",
    **{loss: f"name: dpo, loss: {loss}" for loss in ("ipo", "simpo", "orpo")},
}


class MethodSettings(Settings):
    auto_group: ClassVar[int] = 1
    auto_lora_rate: ClassVar[float] = 3e-4
    # What a row must hold beside its prompt.
    learns_from: ClassVar[Literal["prompts"] | OfflineRows]

    name: Annotated[str, Effect.TENSORS]

    @property
    def parts(self) -> Parts:
        """The adapters and heads that the algorithm needs."""
        return Parts()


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
    samples / `kl_horizon`. It needs a `kl_coef` above 0."""
    kl_horizon: Count = 10_000
    """The horizon of that adaptation, in samples."""
    loss: Literal["clip", "gspo", "cispo", "sapo"] = "clip"
    """The policy loss. `clip` is PPO's."""
    aggregation: Aggregation = "token"
    """How the tokens' losses become one: their mean, the mean of each sample's mean, or their sum
    divided by samples × `rollout.max_new_tokens`, whose auto is 4,096 or a shorter context."""
    entropy_coef: NonNegative = 0.0
    """The weight of an entropy bonus, which is the mean entropy of the tokens' distributions."""
    clip: Positive = 0.2
    """The probability ratio is clipped below at 1 - `clip`."""
    clip_high: Positive | None = None
    """It is clipped above at 1 + `clip_high`. null: the same as `clip`."""
    cispo_cap: Annotated[Positive, Field(ge=1)] = 5.0
    """With `loss: cispo`, the largest probability ratio."""
    sapo_tau_positive: Positive = 1.0
    """With `loss: sapo`, the gate's τ for a positive advantage."""
    sapo_tau_negative: Positive = 1.05
    """Its τ for a negative advantage."""
    importance: Literal["auto", "none", "truncate", "mask"] = "auto"
    """Weigh each token's loss by π_learner / π_sampler. `truncate` caps the weight, and `mask` sets
    it to 0 outside a range. auto: `truncate` in 16 bits and for stale or vLLM samples, else
    `none`."""
    importance_clip: Annotated[Positive, Field(ge=1)] = 2.0
    """The largest importance weight."""
    importance_floor: Share = 0.5
    """With `importance: mask`, the smallest importance weight."""
    dynamic_sampling: bool = False
    """Drop the groups whose rewards are all equal, and sample more prompts in their place."""
    dynamic_rounds: Count = 3
    """The most further rounds that dynamic sampling takes in one step."""
    overlong_tokens: Whole = 0
    """DAPO's soft length penalty. It falls from 0 to -1 over this many tokens, the last before
    `rollout.max_new_tokens`."""
    score_clip: Positive | None = None
    """Clip scores to ± this, after any scaling."""
    scale_scores: bool = False
    """Divide scores by the standard deviation of all scores so far, after any penalty."""
    missing_eos_penalty: NonNegative = 0.0
    """Subtracted from the score of a response that was cut off."""
    mask_truncated: bool = False
    """Responses that were cut off count in baselines, but not in the loss."""

    @model_validator(mode="after")
    def _target_can_move_coef(self) -> Self:
        if self.kl_target and not self.kl_coef:
            raise ValueError(
                "kl_target adapts kl_coef by multiplying it, so a kl_coef of 0 would stay 0; "
                "set kl_coef above 0, or remove kl_target"
            )
        return self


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
    critic: Annotated[Literal["shared", "separate"], Effect.TENSORS] = "shared"
    """`shared` puts a value head on the policy's adapter; `separate` gives the critic an adapter of
    its own."""
    critic_init: Annotated[Text | None, Mark.RUN] = None
    """A decoder reward model's run or LoRA adapter, on the same base, to start a separate critic
    from. It may adapt only unfrozen blocks."""
    critic_init_revision: Text | None = None
    """As `model.revision`, for a `critic_init` on the hub."""
    critic_warmup_steps: Whole = 0
    """Steps in which only the critic trains."""

    @property
    def parts(self) -> Parts:
        init = None
        if self.critic_init:
            revision = self.critic_init_revision
            init = AdapterSource(self.critic_init, revision, "algorithm.critic_init")
        return Parts(critic=Critic(self.critic == "separate", init))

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


class DistillSettings(OnlineSettings):
    auto_group = 1
    smallest_group = 1

    name: Literal["distill"] = "distill"
    teacher: Annotated[Text, Mark.RUN]
    """A model, a LoRA adapter or a finished run, with the student's vocabulary."""
    teacher_revision: Text | None = None
    """As `model.revision`, for a `teacher` on the hub."""
    teacher_base_revision: Text | None = None
    """The same for the base of a teacher that is an adapter. null: the adapter's own, if any."""
    teacher_in: Annotated[Literal["auto", "learner", "scorer"], Mark.UNRECORDED] = "auto"
    """The role that runs the teacher. auto: the learner if the teacher is an adapter on its base,
    which needs no second copy; otherwise the scorer."""
    teacher_quantization: Quantization | None = None
    """null: in the learner, the base's; in the scorer, a run's own, and otherwise none."""
    teacher_trust_remote_code: Annotated[bool, Mark.UNRECORDED] = False
    """Run the teacher repository's own code."""
    kl_coef: NonNegative = 0.0
    """The coefficient of a KL penalty towards the student at step 0."""

    @property
    def parts(self) -> Parts:
        if self.teacher_in != "learner":
            return Parts()
        source = AdapterSource(self.teacher, self.teacher_revision, "algorithm.teacher")
        return Parts(teacher=source)


class SFTSettings(MethodSettings):
    learns_from = "responses"

    name: Literal["sft"] = "sft"
    continue_adapter: Annotated[bool, Effect.TENSORS] = False
    """Train `model.adapter` itself, with its own rank and targets, in the unfrozen blocks.
    Otherwise it stays frozen under a new one."""

    @property
    def parts(self) -> Parts:
        """Embeddings may train, since there is no reference that they would change."""
        return Parts(token_embeddings=True, continues_adapter=self.continue_adapter)


class RewardModelSettings(MethodSettings):
    learns_from = "pairs"

    name: Literal["reward_model"] = "reward_model"
    center_coef: NonNegative = 0.01
    """The weight of (chosen + rejected)², which keeps scores near zero."""

    @property
    def parts(self) -> Parts:
        return Parts(score_head=True)


class DPOSettings(MethodSettings):
    auto_lora_rate = 1e-4
    learns_from = "pairs"

    name: Literal["dpo"] = "dpo"
    beta: Positive = 0.1
    """The loss's β. With `sigmoid` and `ipo`, a higher one stays closer to the reference."""
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid"
    """The preference loss. `sigmoid` is DPO's own. `simpo` and `orpo` need no reference."""
    simpo_gamma: NonNegative = 0.5
    """SimPO's target margin."""


class KTOSettings(MethodSettings):
    auto_lora_rate = 1e-4
    learns_from = "labels"

    name: Literal["kto"] = "kto"
    beta: Positive = 0.1
    """KTO's β. A higher one stays closer to the reference."""
    desirable_weight: Positive = 1.0
    """The weight of the rows labelled true."""
    undesirable_weight: Positive = 1.0
    """The weight of the rows labelled false."""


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

    @property
    def parts(self) -> Parts:
        return Parts(q_heads=True, q_guidance=self.decode_beta)


class CustomSettings(UserCode):
    name: Literal["custom"] = "custom"
    path: CodePath
    """The algorithm's class, as `file.py:Class` or `package.module:Class`."""
    args: Arguments = Field(default_factory=dict)
    """Values for the class's attributes, or keyword arguments for its constructor."""
    trains_on: Annotated[Literal["prompts"] | OfflineRows, Effect.TENSORS]
    """Filled in from the class, so that a finished run opens without its code."""


class CustomOnlineSettings(CustomSettings, OnlineSettings):
    smallest_group = 1

    name: Literal["custom"] = "custom"
    trains_on: Literal["prompts"] = "prompts"
    critic: Annotated[Literal["shared", "separate"] | None, Effect.TENSORS] = None
    """Filled in from the class's `needs_critic`."""

    @property
    def parts(self) -> Parts:
        return Parts(critic=Critic(self.critic == "separate") if self.critic else None)


class CustomOfflineSettings(CustomSettings, MethodSettings):
    name: Literal["custom"] = "custom"
    trains_on: OfflineRows

    @property
    def learns_from(self) -> OfflineRows:  # type: ignore[override]
        return self.trains_on


def declared_by(kind: Any, path: str) -> dict[str, Any]:
    """The settings that a user's algorithm class declares: `trains_on`, and online `critic`."""
    if not (isinstance(kind, type) and hasattr(kind, "trains_on")):
        raise InputError(
            f"algorithm.path: {path} should be a subclass of ray_rlhf.Algorithm, with an "
            "`advantages` method, or of ray_rlhf.OfflineAlgorithm, with a `loss` method"
        )
    if kind.trains_on not in ("prompts", *get_args(OfflineRows)):
        known = ", ".join(get_args(OfflineRows))
        raise InputError(f"{path}: trains_on should be one of {known}, not {kind.trains_on!r}")
    if kind.trains_on != "prompts":
        return {"trains_on": kind.trains_on}
    if (critic := getattr(kind, "needs_critic", None)) not in (None, "shared", "separate"):
        raise InputError(
            f"{path}: needs_critic should be 'shared', 'separate' or None, not {critic!r}"
        )
    return {"trains_on": "prompts", "critic": critic}


AlgorithmSettings = Annotated[
    PPOSettings
    | GRPOSettings
    | RLOOSettings
    | DistillSettings
    | SFTSettings
    | RewardModelSettings
    | DPOSettings
    | KTOSettings
    | ILQLSettings
    | Annotated[CustomOnlineSettings | CustomOfflineSettings, Field(discriminator="trains_on")],
    Field(discriminator="name"),
]
