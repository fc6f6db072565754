"""Settings of the data. docs/data.md says what each one means."""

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
    format: Format = "auto"
    columns: dict[str, str] = Field(default_factory=dict)
    system_prompt: Text | None = None
    prompt_template: Text | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    max_prompt_tokens: Count = 1024
    max_response_tokens: Count = 1024
    truncate: Literal["left", "right", "drop"] = "left"
    answer_phrase: Text | None = None
    chunk_chars: Count = 2000
    chunk_overlap: Whole = 0
    chunk_prefix: str = ""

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
