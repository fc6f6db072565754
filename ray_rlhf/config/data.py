"""Settings of the data."""

import string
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
    """Of a hub's set."""
    data_dir: Text | None = None
    """A folder within the set."""
    split: Text | None = None
    """null: train, or for `data.eval` validation or else test."""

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
    """The source of the rows. Required, unless they are passed in memory."""
    eval: DataSource | None = None
    """The source of held-out rows."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of `train`, in place of `eval`; the same rows for every method."""
    format: Format = "auto"
    """The layout. auto: told from the columns."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Our name: yours, such as `{prompt: article, completion: summary}`."""
    system_prompt: Text | None = None
    """For rows with no system message."""
    prompt_template: Text | None = None
    """Builds the prompt from columns: `"summarize: {article}"`. `{{` and `}}` are plain braces."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to the template."""
    max_prompt_tokens: Count = 1024
    """Also bounded by the model's context, less `rollout.max_new_tokens` when sampling."""
    max_response_tokens: Count = 1024
    """For offline methods."""
    truncate: Literal["left", "right", "drop"] = "left"
    """The side on which a prompt is cut; `drop` leaves a long row out."""
    answer_phrase: Text | None = None
    """Takes the place of GSM8K's `####`, such as `"The final answer is "`."""
    chunk_chars: Count = 2000
    """Raw text: a chunk's characters."""
    chunk_overlap: Whole = 0
    """Those that it shares with the last."""
    chunk_prefix: str = ""
    """Text before each chunk, which takes no loss."""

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

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("give eval or eval_fraction, not both")
        if self.chunk_overlap >= self.chunk_chars:
            raise ValueError("chunk_overlap should be less than chunk_chars")
        return self
