"""The settings of a run, and the rules that hold between its sections."""

import math
from typing import Annotated, Any, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from ray_rlhf.config.algorithms import (
    AlgorithmSettings,
    DistillSettings,
    KTOSettings,
    OnlineSettings,
    PPOSettings,
    declared_by,
)
from ray_rlhf.config.base import (
    Seed,
    Settings,
    Text,
)
from ray_rlhf.config.data import DataSettings
from ray_rlhf.config.env import ENV_REWARD, PYTHON_TOOL, EnvSettings
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.model import LoraSettings, ModelSettings
from ray_rlhf.config.rewards import RewardSettings, with_ids
from ray_rlhf.config.sandbox import SandboxSettings
from ray_rlhf.config.training import CallbackSettings, EvalSettings, TrackingSettings, TrainSettings
from ray_rlhf.config.user_code import import_callable
from ray_rlhf.config.workers import ClusterSettings, LearnerSettings, RoleSettings, RolloutSettings


class Config(Settings):
    """All the settings of one run. `load_config` builds it from a file or a dictionary."""

    seed: Seed = 0
    """Seeds the adapter's initial weights, the shuffling of the rows and every sample."""
    output_dir: Annotated[Text, Mark.VERBATIM, Mark.UNRECORDED, Mark.SAME_IN_ALL_TRIALS] = (
        "runs/run"
    )
    """The run's folder, or a URI such as `s3://bucket/run`. A config file defaults to `runs/<its
    name>`."""
    model: ModelSettings
    lora: Annotated[LoraSettings | None, Effect.TENSORS] = Field(default_factory=LoraSettings)
    """null trains the unfrozen blocks' own weights, with a frozen copy as the reference."""
    data: DataSettings = Field(default_factory=DataSettings)
    algorithm: AlgorithmSettings
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    env: EnvSettings | None = None
    """Tools or an environment, for multi-turn episodes. null: a response is one turn."""
    rewards: list[RewardSettings] = Field(default_factory=list)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: Annotated[EvalSettings, Effect.EVALUATION, Mark.SAME_IN_ALL_TRIALS] = Field(
        default_factory=EvalSettings
    )
    scorer: Annotated[RoleSettings, Mark.UNRECORDED] = Field(default_factory=RoleSettings)
    learner: Annotated[LearnerSettings, Mark.UNRECORDED] = Field(default_factory=LearnerSettings)
    cluster: Annotated[ClusterSettings, Mark.UNRECORDED, Mark.SAME_IN_ALL_TRIALS] = Field(
        default_factory=ClusterSettings
    )
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    tracking: Annotated[TrackingSettings, Mark.UNRECORDED] = Field(default_factory=TrackingSettings)
    callbacks: Annotated[
        list[Annotated[CallbackSettings, Mark.CODE, Mark.SHORT_FOR_PATH]],
        Mark.CODE,
        Mark.UNRECORDED,
        Effect.NOTHING,
    ] = Field(default_factory=list)

    @property
    def online(self) -> bool:
        return isinstance(self.algorithm, OnlineSettings)

    @property
    def classifies(self) -> bool:
        """Whether the model is a reward model, which gives a score and no text."""
        return self.algorithm.parts.score_head

    @property
    def distills(self) -> bool:
        return isinstance(self.algorithm, DistillSettings)

    @property
    def scorer_has_teacher(self) -> bool:
        return isinstance(self.algorithm, DistillSettings) and self.algorithm.teacher_in == "scorer"

    @property
    def has_environment(self) -> bool:
        """Whether the user's code may make an episode's prompt, and give it a reward."""
        return bool(self.env and (self.env.path or self.env.agent))

    @property
    def has_agent(self) -> bool:
        return bool(self.env and self.env.agent)

    @property
    def has_training_reward(self) -> bool:
        """Whether samples may have a summed reward. An environment may give its own."""
        return self.has_environment or any(not reward.eval_only for reward in self.rewards)

    @property
    def uses_sandbox(self) -> bool:
        runs_python = self.env is not None and PYTHON_TOOL in self.env.tools
        return runs_python or any(reward.type == "code" for reward in self.rewards)

    @property
    def continues_adapter(self) -> bool:
        return self.algorithm.parts.continues_adapter

    @property
    def corrects(self) -> bool:
        """Whether the adapter is initialised to correct the base's quantisation error."""
        return self.lora is not None and self.lora.corrects

    @property
    def rewrites_base(self) -> bool:
        return self.lora is not None and self.lora.init == "loftq" and self.lora.loftq_rounds > 1

    @property
    def sampler_rounds_differently(self) -> bool:
        """Whether its probabilities differ from the learner's, even with the same weights."""
        return self.rollout.engine == "vllm" or self.model.dtype != "float32"

    @property
    def eval_seed(self) -> int:
        return self.seed if self.eval.seed is None else self.eval.seed

    @property
    def result_name(self) -> str:
        return "adapter" if self.lora else "model"

    @property
    def roles(self) -> dict[str, RoleSettings]:
        """The roles that the run starts. An offline run samples only to evaluate with rewards."""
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
        """Whether held-out data, if there is any, is evaluated after this step."""
        return step == self.train.steps or bool(self.eval.every and step % self.eval.every == 0)

    def rows_per_step(self, rows: int) -> int:
        """Online, a prompt may repeat within a step. Offline, an example never does."""
        return self.prompts_per_step if self.online else min(self.train.batch_size, rows or 1)

    def steps_per_epoch(self, rows: int) -> int:
        return rows and math.ceil(rows / self.rows_per_step(rows))

    @field_validator("algorithm", mode="before")
    @classmethod
    def _ask_custom_class(cls, raw: Any) -> Any:
        """The user's class says whether it is online, and so which settings it has."""
        if not isinstance(raw, dict) or raw.get("name") != "custom" or raw.get("trains_on"):
            return raw
        if ":" not in (path := str(raw.get("path"))):
            return raw | {"trains_on": "prompts"}  # the path's own check refuses it
        return raw | declared_by(import_callable(path), path)

    @field_validator("callbacks", mode="before")
    @classmethod
    def _one_or_more(cls, given: object) -> object:
        return [given] if isinstance(given, str | dict) else given

    @field_serializer("callbacks", mode="wrap")
    def _without_those_in_memory(self, callbacks: list[CallbackSettings], dump: Any) -> Any:
        return dump([callback for callback in callbacks if callback.function is None])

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
        if self.has_environment and any(reward.id == ENV_REWARD for reward in self.rewards):
            raise ValueError(f"rewards: '{ENV_REWARD}' is the environment's own; choose another id")
        if self.learner.zero_stage == 3 and "rollout" in self.roles and not self.rollout.workers:
            raise ValueError(
                "rollout.workers: 0 samples on the learner's weights, which learner.zero_stage: 3 "
                "divides; lower the stage"
            )
        if isinstance(self.algorithm, OnlineSettings):
            self._check_online(self.algorithm)
            self._check_online_options(self.algorithm)
        if isinstance(self.algorithm, KTOSettings) and self.train.batch_size < 2:
            raise ValueError(
                "kto takes its baseline from mismatched rows, so train.batch_size should be at "
                "least 2"
            )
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

    def _check_online(self, algorithm: OnlineSettings) -> None:
        batch, group = self.train.batch_size, self.group_size
        if self.rewards and not self.has_training_reward and not self.distills:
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

    def _check_online_options(self, algorithm: OnlineSettings) -> None:
        if self.distills and any(reward.id == "teacher_kl" for reward in self.rewards):
            raise ValueError("rewards: 'teacher_kl' is a metric of distill; choose another id")
        if algorithm.dynamic_sampling and self.distills:
            raise ValueError(
                "algorithm.dynamic_sampling drops the groups of equal rewards, but distill learns "
                "from those too"
            )
        if algorithm.dynamic_sampling and self.group_size < 2:
            raise ValueError(
                "algorithm.dynamic_sampling compares the samples of one prompt, so "
                "rollout.samples_per_prompt should be at least 2"
            )
        if algorithm.overlong_tokens > self.rollout.most_new_tokens:
            raise ValueError(
                f"algorithm.overlong_tokens ({algorithm.overlong_tokens}) is above "
                f"rollout.max_new_tokens ({self.rollout.most_new_tokens})"
            )
