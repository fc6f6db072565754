"""Settings for training, evaluation, callbacks and trackers."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Seed, Settings, Text, Whole
from ray_rlhf.config.marks import Effect, Mark
from ray_rlhf.config.user_code import Arguments, CodePath, UserCode


class TrainSettings(Settings):
    steps: Count | Auto = "auto"
    """The number of steps. auto: as many as `epochs` needs, or one epoch."""
    epochs: Positive | None = None
    """The number of epochs, as an alternative to `steps`."""
    batch_size: Count = 64
    """Rows in a step, over all ranks. Online it counts samples, and must be a multiple of
    `rollout.samples_per_prompt`."""
    learning_rate: Positive | Auto = "auto"
    """AdamW's peak learning rate. auto, with LoRA: online, 3 / (hidden size × unfrozen blocks), at
    most 3e-3; offline, 3e-4 (DPO and KTO 1e-4); with `rsqrt` scaling, divided by √rank. Without
    LoRA: 1e-5."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """The learning rate schedule after the warm-up."""
    warmup_steps: Whole | Annotated[float, Field(gt=0, lt=1)] = 0
    """Steps in which the learning rate rises linearly. Below 1, it is a share of all the steps."""
    weight_decay: NonNegative = 0.0
    """AdamW's weight decay."""
    adam_beta1: Annotated[NonNegative, Field(lt=1)] = 0.9
    """AdamW's β₁."""
    adam_beta2: Annotated[NonNegative, Field(lt=1)] = 0.999
    """AdamW's β₂."""
    adam_epsilon: Positive = 1e-8
    """AdamW's ε."""
    max_grad_norm: NonNegative | None = 1.0
    """The gradient norm to clip to. null or 0: no clipping."""
    log_samples: Annotated[Whole, Mark.UNRECORDED] = 8
    """Samples written for each step and each evaluation. An evaluation also writes as many of each
    held-out set's worst rows."""
    print_samples: Annotated[Whole, Mark.UNRECORDED] = 0
    """How many of each step's logged samples to print in the terminal."""
    checkpoint_every: Annotated[Whole, Mark.UNRECORDED] = 10
    """Steps between checkpoints. The last step is always saved, and with 0 no other is."""
    keep_checkpoints: Annotated[Count, Mark.UNRECORDED] = 2
    """How many checkpoints to keep. An old one is deleted only once a new one is complete."""
    keep_best: Annotated[Text | None, Mark.UNRECORDED, Effect.EVALUATION] = "auto"
    """The metric by which `best/` is chosen at each evaluation. Less is better for a
    [cost](results.md#the-best-step), such as a loss, and for a name after `-`. auto: `eval/reward`,
    else `eval/teacher_kl` or `eval/loss`. null: no `best/`."""
    patience: Annotated[Count | None, Mark.UNRECORDED] = None
    """Stop after this many evaluations in a row without a new best. null: never."""
    resume: Annotated[bool | Literal["force"], Mark.UNRECORDED] = True
    """Resume from the folder's checkpoint. false moves the earlier run to `previous/` and starts at
    step 0. `force` accepts changes that would be refused, and records them in the run. A
    sweep that has results refuses false."""

    @property
    def depends_on_steps(self) -> bool:
        """Whether the learning rate of a step depends on how many there are."""
        return self.schedule != "constant" or 0 < self.warmup_steps < 1

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps != "auto":
            raise ValueError("give steps or epochs, not both")
        return self

    @model_validator(mode="after")
    def _prints_logged_samples(self) -> Self:
        if self.print_samples > self.log_samples:
            raise ValueError(f"print_samples cannot be more than log_samples ({self.log_samples})")
        return self


class EvalSettings(Settings):
    every: Whole = 10
    """Steps between evaluations. There is always one before the first step and one after the last.
    """
    max_rows: Count = 256
    """The most held-out rows to use. Every evaluation has the same rows and random numbers."""
    temperature: NonNegative | Auto = "auto"
    """The sampling temperature in evaluations. auto: `rollout.temperature`. 0 is greedy."""
    samples_per_prompt: Count = 1
    """Samples for each held-out prompt. Above 1, evaluations also report pass@k."""
    seed: Seed | None = None
    """Chooses the rows of `data.eval_fraction` and evaluation's random numbers. null: `seed`."""


class CallbackSettings(UserCode):
    path: CodePath
    """The callback's class, as `file.py:Class` or `package.module:Class`. A bare string stands for
    this."""
    args: Arguments = Field(default_factory=dict)
    """Keyword arguments for its constructor."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: Any) -> Any:
        return {"path": raw} if isinstance(raw, str) else raw


class TrackingSettings(Settings):
    to: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Trackers that get each step's metrics. Each is an extra of the package."""
    project: Text = "ray-rlhf"
    """Weights & Biases' project, and MLflow's experiment."""
    name: Text | None = None
    """The run's name in the trackers. null: its folder's name."""

    @field_validator("to", mode="before")
    @classmethod
    def _one_or_more(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given or []
