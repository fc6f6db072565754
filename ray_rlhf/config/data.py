"""Settings of the data."""

import string
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_serializer, model_validator

from ray_rlhf.config.base import Count, Settings, Text, Whole

Format = Literal[
    "auto",
    "prompts",
    "prompt_completion",
    "messages",
    "vicuna",
    "orca",
    "alpaca",
    "gsm8k",
    "raw_text",
    "preferences",
    "scored",
    "verl",
]


class DataSource(Settings):
    """Where rows come from. A bare string stands for its `path`."""

    path: Text
    """A file, a glob, a folder or a hub id. A bare string stands for this."""
    subset: Text | None = None
    """The subset (configuration) of a hub dataset."""
    data_dir: Text | None = None
    """A folder within the dataset."""
    split: Text | None = None
    """null: `train`; for `data.eval`, `validation` or else `test`."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, raw: Any) -> Any:
        return {"path": raw} if isinstance(raw, str) else raw

    @model_serializer
    def _to_path(self) -> Any:
        given = {key: value for key, value in self if value is not None}
        return given if len(given) > 1 else self.path


class DataSettings(Settings):
    train: DataSource | None = None
    """The training data. Required, unless rows are passed in memory."""
    eval: DataSource | None = None
    """The held-out data."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of `train`, as an alternative to `eval`. Every algorithm holds out the
    same rows."""
    format: Format = "auto"
    """The dataset format. auto: detected from the columns."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Maps our column names to yours, such as `{prompt: article, completion: summary}`."""
    system_prompt: Text | None = None
    """A system prompt for rows that have none."""
    prompt_template: Text | None = None
    """Builds the prompt from columns: `"summarize: {article}"`. `{{` and `}}` are plain braces."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the chat template."""
    template_date: Text | None = None
    """The date for a chat template that prints it, such as `2026-01-31`. null: when the run first
    started."""
    max_prompt_tokens: Count = 1024
    """The longest prompt. It is also limited by the model's context, less `rollout.max_new_tokens`
    when sampling."""
    max_response_tokens: Count = 1024
    """The longest response, for offline algorithms."""
    truncate: Literal["left", "right", "drop"] = "left"
    """The side on which a long prompt is truncated; `drop` leaves a long row out."""
    answer_phrase: Text | None = None
    """Replaces GSM8K's `####`, for example with `"The final answer is "`."""
    chunk_chars: Count = 2000
    """Raw text is split into chunks of this many characters."""
    chunk_overlap: Whole = 0
    """Characters that a chunk shares with the one before."""
    chunk_prefix: str = ""
    """Text to put before each chunk. It is not in the loss."""

    @field_validator("format", mode="before")
    @classmethod
    def _by_any_name(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        name = given.lower().replace("-", "_").replace(" ", "_")
        return {"sharegpt": "vicuna", "text": "raw_text"}.get(name, name)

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

    @field_validator("template_date")
    @classmethod
    def _is_a_date(cls, text: str | None) -> str | None:
        return text and datetime.fromisoformat(text).isoformat()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("give eval or eval_fraction, not both")
        if self.chunk_overlap >= self.chunk_chars:
            raise ValueError("chunk_overlap should be less than chunk_chars")
        return self
