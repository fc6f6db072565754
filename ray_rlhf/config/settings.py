"""The settings of a run. docs/settings.md says what each one means."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from ray_rlhf.config.algorithms import (
    AlgorithmSettings,
    OnlineSettings,
    PPOSettings,
    RewardModelSettings,
    SFTSettings,
)
from ray_rlhf.config.base import (
    Auto,
    Count,
    NonNegative,
    Positive,
    Quantization,
    Settings,
    Text,
    Whole,
)
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.rewards import RewardSettings, with_ids

Seed = Annotated[Whole, Field(lt=2**63)]


class Headers(Settings):
    """What opens each turn of a conversation, for a tokenizer with no chat template."""

    system: str = "### System:\n"
    user: str = "### User:\n"
    response: str = "### Response:\n"


class ModelSettings(Settings):
    name: Text
    adapter: Text | None = None
    num_layers_unfrozen: int = -1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    quantization: Quantization = "none"
    double_quantization: bool = False
    chat_template: Text | None = None
    headers: Headers | Auto | None = "auto"
    eos_token: Text | None = None
    trust_remote_code: bool = False

    @field_validator("quantization", mode="before")
    @classmethod
    def _null_is_none(cls, given: object) -> object:
        return "none" if given is None else given

    @field_validator("num_layers_unfrozen")
    @classmethod
    def _counts_blocks(cls, count: int) -> int:
        if count < -1:
            raise ValueError(f"should be a number of blocks, or -1 for all, not {count}")
        return count


class LoraSettings(Settings):
    rank: Count = 16
    alpha: Positive = 32
    scaling: Literal["linear", "rsqrt"] = "linear"
    targets: Literal["all", "attention", "mlp"] | Annotated[list[Text], Field(min_length=1)] = "all"
    dropout: Annotated[NonNegative, Field(lt=1)] = 0.0
    init: Literal["default", "gaussian", "loftq", "calibrated"] = "default"
    loftq_rounds: Count = 5
    calibration_rows: Count = 32
    init_from: Text | None = None

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.scaling == "rsqrt" else self.rank)


class RoleSettings(Settings):
    workers: Count | Auto = 1
    gpus: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"


class RolloutSettings(RoleSettings):
    workers: Whole | Auto = 1
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Whole | None = None
    stop: list[Text] = Field(default_factory=list)
    samples_per_prompt: Count | Auto = "auto"
    max_staleness: Whole = 0
    chunk_size: Count | Auto = "auto"
    cache_gb: NonNegative | Auto = "auto"


class LearnerSettings(RoleSettings):
    zero_stage: Annotated[int, Field(ge=0, le=3)] = 2
    offload: Literal["none", "optimizer", "all"] = "none"
    micro_batch_tokens: Count | Auto = "auto"
    activations: Literal["keep", "recompute", "compress"] = "keep"
    compression: Literal["L1", "L1.1", "L1.2", "L2", "L2.1", "L2.2"] = "L2"

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.zero_stage < (stage := {"none": 0, "optimizer": 1, "all": 3}[self.offload]):
            raise ValueError(f"offload: {self.offload} needs a zero_stage of at least {stage}")
        if self.workers != 1 and self.gpus != "auto" and 0 < self.gpus <= 0.5:
            raise ValueError("two ranks cannot share a card, so gpus should be above 0.5")
        if self.activations == "compress" and self.compression >= "L2" and self.zero_stage == 3:
            raise ValueError(
                f"compression: {self.compression} takes gradients of its own, which zero_stage: 3 "
                "does not allow; choose L1, or lower the stage"
            )
        return self


class TrainSettings(Settings):
    steps: Count | Auto = "auto"
    epochs: Positive | None = None
    batch_size: Count = 64
    learning_rate: Positive | Auto = "auto"
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative | None = 1.0
    log_samples: Whole = 8
    checkpoint_every: Whole = 10
    keep_checkpoints: Count = 2
    resume: bool = True

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps != "auto":
            raise ValueError("give steps or epochs, not both")
        return self


class EvalSettings(Settings):
    every: Whole = 10
    max_rows: Count = 256
    temperature: NonNegative | Auto = "auto"
    seed: Seed | None = None


class ClusterSettings(Settings):
    address: Text | None = None
    inline: bool = False
    max_restarts: Whole = 5
    wait_seconds: NonNegative = 3600.0

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.inline and self.address:
            raise ValueError("an inline run uses no Ray, so it takes no address")
        return self


class TrackingSettings(Settings):
    to: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    project: Text = "ray-rlhf"
    name: Text | None = None

    @field_validator("to", mode="before")
    @classmethod
    def _one_or_more(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given or []


class Config(Settings):
    seed: Seed = 0
    output_dir: Text = "runs/run"
    model: ModelSettings
    lora: LoraSettings | None = Field(default_factory=LoraSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    algorithm: AlgorithmSettings
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    rewards: list[RewardSettings] = Field(default_factory=list)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    scorer: RoleSettings = Field(default_factory=RoleSettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    tracking: TrackingSettings = Field(default_factory=TrackingSettings)

    @property
    def online(self) -> bool:
        return isinstance(self.algorithm, OnlineSettings)

    @property
    def classifies(self) -> bool:
        """Whether the model gives a score, as opposed to text."""
        return isinstance(self.algorithm, RewardModelSettings)

    @property
    def continues_adapter(self) -> bool:
        return isinstance(self.algorithm, SFTSettings) and self.algorithm.continue_adapter

    @property
    def corrects(self) -> bool:
        """Whether the adapter starts at the base's quantisation error."""
        return self.lora is not None and self.lora.init in ("loftq", "calibrated")

    @property
    def rewrites_base(self) -> bool:
        return self.lora is not None and self.lora.init == "loftq" and self.lora.loftq_rounds > 1

    @property
    def eval_seed(self) -> int:
        return self.seed if self.eval.seed is None else self.eval.seed

    @property
    def result_name(self) -> str:
        return "adapter" if self.lora else "model"

    @property
    def roles(self) -> dict[str, RoleSettings]:
        """Those that the run starts. An offline one samples only for its rewards to evaluate."""
        names = ("rollout", "scorer", "learner") if self.online or self.rewards else ("learner",)
        return {name: getattr(self, name) for name in names}

    @property
    def group_size(self) -> int:
        size = self.rollout.samples_per_prompt
        return self.algorithm.auto_group if size == "auto" else size

    @property
    def prompts_per_step(self) -> int:
        return self.train.batch_size // self.group_size

    def evaluates_after(self, step: int) -> bool:
        """Where there is held-out data."""
        return step == self.train.steps or bool(self.eval.every and step % self.eval.every == 0)

    def rows_per_step(self, rows: int) -> int:
        """A prompt may repeat within a step, for new samples; a fixed response does not."""
        return self.prompts_per_step if self.online else min(self.train.batch_size, rows)

    @field_validator("rewards")
    @classmethod
    def _name_rewards(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        return with_ids(rewards)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.model.num_layers_unfrozen == 0 and not self.classifies:
            raise ValueError(
                "model.num_layers_unfrozen: 0 trains only a reward model's head; "
                f"{self.algorithm.name} needs at least one block"
            )
        if self.continues_adapter and not (self.model.adapter and self.lora):
            raise ValueError("algorithm.continue_adapter needs model.adapter and lora")
        self._check_quantization()
        if self.learner.zero_stage == 3 and "rollout" in self.roles and not self.rollout.workers:
            raise ValueError(
                "rollout.workers: 0 samples on the learner's weights, which learner.zero_stage: 3 "
                "divides; lower the stage"
            )
        if isinstance(self.algorithm, OnlineSettings):
            self._check_online(self.algorithm)
        return self

    def _check_quantization(self) -> None:
        kind, lora = self.model.quantization, self.lora
        if lora and self.corrects:
            if kind == "none":
                raise ValueError(
                    f"lora.init: {lora.init} makes up for quantisation, so it needs "
                    "model.quantization. A published LoftQ model needs no lora.init"
                )
            if self.continues_adapter or lora.init_from or not self.model.num_layers_unfrozen:
                raise ValueError(
                    f"lora.init: {lora.init} starts a new adapter, which rules out lora.init_from, "
                    "algorithm.continue_adapter and model.num_layers_unfrozen: 0"
                )
        if kind != "none" and not lora:
            raise ValueError(f"model.quantization: {kind} freezes the blocks, so it needs lora")
        if kind != "none" and self.learner.zero_stage == 3:
            raise ValueError(
                f"learner.zero_stage: 3 cannot divide a base in model.quantization: {kind}; "
                "lower the stage"
            )

    def _check_online(self, algorithm: OnlineSettings) -> None:
        batch, group = self.train.batch_size, self.group_size
        if self.rewards and all(reward.eval_only for reward in self.rewards):
            raise ValueError(
                "rewards: every reward is eval_only, so there is nothing to learn from"
            )
        if self.lora and self.lora.dropout:
            raise ValueError(
                f"lora.dropout: should be 0 for {algorithm.name}, or the learner would disagree "
                "with the sampler"
            )
        if group < algorithm.smallest_group:
            raise ValueError(
                f"{algorithm.name} compares the samples of one prompt, so "
                f"rollout.samples_per_prompt should be at least {algorithm.smallest_group}"
            )
        if batch % group:
            raise ValueError(
                f"train.batch_size ({batch}) should be a multiple of "
                f"rollout.samples_per_prompt ({group})"
            )
        if algorithm.minibatch_size != "auto" and algorithm.minibatch_size > batch:
            raise ValueError(
                f"algorithm.minibatch_size ({algorithm.minibatch_size}) is above "
                f"train.batch_size ({batch})"
            )
        if isinstance(algorithm, PPOSettings) and algorithm.critic_init and not self.lora:
            raise ValueError("algorithm.critic_init is an adapter, so it needs lora")
