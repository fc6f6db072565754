"""The settings of a run. docs/settings.md says what each one means."""

import string
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from ray_rlhf.config.algorithms import AlgorithmSettings, PPOSettings
from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Settings, Text, Whole
from ray_rlhf.config.rewards import RewardSettings, with_ids


class ModelSettings(Settings):
    name: Text
    adapter: Text | None = None
    num_layers_unfrozen: int = -1
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Text | None = None
    eos_token: Text | None = None
    trust_remote_code: bool = False

    @field_validator("num_layers_unfrozen")
    @classmethod
    def _trains_something(cls, count: int) -> int:
        if count == 0 or count < -1:
            raise ValueError(f"should be a number of blocks from 1, or -1 for all, not {count}")
        return count


class LoraSettings(Settings):
    rank: Count = 16
    alpha: Positive = 32
    scaling: Literal["linear", "rsqrt"] = "linear"
    targets: Literal["all", "attention", "mlp"] | Annotated[list[Text], Field(min_length=1)] = "all"
    dropout: float = 0.0
    init: Literal["default", "gaussian"] = "default"

    @field_validator("dropout")
    @classmethod
    def _off(cls, dropout: float) -> float:
        if dropout:
            raise ValueError(
                "should be 0: with dropout the learner would disagree with the sampler"
            )
        return dropout

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank**0.5 if self.scaling == "rsqrt" else self.rank)


class DataSource(Settings):
    """Where rows come from. A bare string stands for its `path`."""

    path: Text
    subset: Text | None = None
    data_dir: Text | None = None
    split: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: Any) -> Any:
        return {"path": raw} if isinstance(raw, str) else raw

    @model_serializer
    def _to_path(self) -> Any:
        given = {key: value for key, value in self if value is not None}
        return given if len(given) > 1 else self.path


class DataSettings(Settings):
    train: DataSource | None = None  # may be left out where the rows are passed in memory
    eval: DataSource | None = None
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    format: Literal["auto", "prompts", "gsm8k"] = "auto"
    columns: dict[str, str] = Field(default_factory=dict)
    system_prompt: Text | None = None
    prompt_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_prompt_tokens: Count = 1024
    truncate: Literal["left", "right", "drop"] = "left"

    @field_validator("prompt_template")
    @classmethod
    def _names_columns(cls, template: str | None) -> str | None:
        if template is not None:
            advice = "should name columns, as in 'summarize: {article}'; {{ and }} are plain braces"
            try:
                fields = [part[1:] for part in string.Formatter().parse(template)]
                names = [name for name, spec, _ in fields if name is not None and not spec]
                template.format_map(dict.fromkeys(names, ""))
            except (AttributeError, IndexError, KeyError, ValueError):
                raise ValueError(advice) from None
            if not names:
                raise ValueError(advice)
        return template

    @model_validator(mode="after")
    def _one_eval_set(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("give eval or eval_fraction, not both")
        return self


class RoleSettings(Settings):
    workers: Count = 1
    gpus: Annotated[float, Field(ge=0, le=1)] | Auto = "auto"


class RolloutSettings(RoleSettings):
    max_new_tokens: Count = 256
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Whole | None = None
    stop: list[Text] = Field(default_factory=list)
    samples_per_prompt: Count | Auto = "auto"
    max_staleness: Annotated[int, Field(ge=0, le=0)] = 0
    chunk_size: Count | Auto = "auto"
    cache_gb: NonNegative | Auto = "auto"


class LearnerSettings(RoleSettings):
    workers: Annotated[int, Field(ge=1, le=1)] = 1
    zero_stage: Annotated[int, Field(ge=0, le=2)] = 2
    micro_batch_tokens: Count | Auto = "auto"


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

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps != "auto":
            raise ValueError("give steps or epochs, not both (train.steps=auto clears the steps)")
        return self


class EvalSettings(Settings):
    every: Whole = 10
    max_rows: Count = 256
    temperature: NonNegative | Auto = "auto"


class ClusterSettings(Settings):
    address: Text | None = None
    inline: bool = False

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.inline and self.address:
            raise ValueError("an inline run uses no Ray, so it takes no address")
        return self


class Config(Settings):
    seed: Annotated[Whole, Field(lt=2**63)] = 0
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

    @property
    def group_size(self) -> int:
        size = self.rollout.samples_per_prompt
        return self.algorithm.auto_group if size == "auto" else size

    @property
    def prompts_per_step(self) -> int:
        return self.train.batch_size // self.group_size

    @field_validator("rewards")
    @classmethod
    def _name_rewards(cls, rewards: list[RewardSettings]) -> list[RewardSettings]:
        if rewards and all(reward.eval_only for reward in rewards):
            raise ValueError("every reward is eval_only, so there is nothing to learn from")
        return with_ids(rewards)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        algorithm, batch, group = self.algorithm, self.train.batch_size, self.group_size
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
        return self
