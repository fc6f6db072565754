"""Settings of a run's course: its steps, its evaluations and who hears of them."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from ray_rlhf.config.base import Auto, Count, NonNegative, Positive, Seed, Settings, Text, Whole


class TrainSettings(Settings):
    steps: Count | Auto = "auto"
    """auto: as `epochs` says, or one pass over the rows."""
    epochs: Positive | None = None
    """Passes over the rows, in place of `steps`."""
    batch_size: Count = 64
    """Rows in a step; online, samples, and a multiple of `rollout.samples_per_prompt`."""
    learning_rate: Positive | Auto = "auto"
    """AdamW's. auto, with LoRA: online, 3 / (the model's width × its unfrozen blocks), and 3e-3 at
    most; offline 3e-4 (DPO 1e-4); under `rsqrt` scaling, divided by √rank. Whole blocks: 1e-5."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """Of the learning rate, after the warm-up."""
    warmup_steps: Whole = 0
    """In which the rate rises linearly."""
    weight_decay: NonNegative = 0.0
    """AdamW's."""
    max_grad_norm: NonNegative | None = 1.0
    """null or 0: no clipping."""
    log_samples: Whole = 8
    """Samples written for each step and each evaluation."""
    checkpoint_every: Whole = 10
    """Steps, and so the most that a kill costs. The last step is always saved; 0 saves no
    others."""
    keep_checkpoints: Count = 2
    """An older one is deleted once a newer one is whole."""
    resume: bool = True
    """false moves the earlier run to `previous/`, and starts from step 0."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.epochs and self.steps != "auto":
            raise ValueError("give steps or epochs, not both")
        return self


class EvalSettings(Settings):
    every: Whole = 10
    """Steps between evaluations, beside those before the first step and after the last; 0: none."""
    max_rows: Count = 256
    """Held-out rows to use. They and the random numbers are the same each time."""
    temperature: NonNegative | Auto = "auto"
    """auto: the rollout's. 0 is greedy."""
    seed: Seed | None = None
    """Chooses the rows of `data.eval_fraction` and evaluation's random numbers. null: `seed`."""


class TrackingSettings(Settings):
    to: list[Literal["tensorboard", "wandb", "mlflow"]] = Field(default_factory=list)
    """Trackers that get each step's metrics. Each is an extra of the package."""
    project: Text = "ray-rlhf"
    """Weights & Biases' project, and MLflow's experiment."""
    name: Text | None = None
    """The tracked run's. null: its folder's."""

    @field_validator("to", mode="before")
    @classmethod
    def _one_or_more(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given or []
