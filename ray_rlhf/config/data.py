"""Settings of the data."""

import re
import string
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from ray_rlhf.config.base import Auto, Count, NonNegative, Settings, Share, Text, Whole
from ray_rlhf.config.marks import Effect, Mark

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


def _names_columns(template: str) -> str:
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


PromptTemplate = Annotated[Text, AfterValidator(_names_columns)]


class DataSource(Settings):
    """Where rows come from. A bare string stands for its `path`."""

    path: Annotated[Text, Mark.DATA]
    """A file, a glob, a folder or a hub id. A bare string stands for this."""
    revision: Text | None = None
    """As `model.revision`, for a hub dataset."""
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


class MixedSource(DataSource):
    """One of several data sets."""

    name: Annotated[Text | None, Mark.VERBATIM] = None
    """The value of its rows' `data_source` column. null: a row's own, or else the file's name."""
    weight: NonNegative | None = None
    """Its share of the rows that are drawn, relative to the others'. If no entry has a weight, the
    sets are concatenated; otherwise null is 1."""
    columns: dict[str, str] | None = None
    """Replaces `data.columns` for this set."""
    prompt_template: Annotated[PromptTemplate | None, Mark.VERBATIM] = None
    """Replaces `data.prompt_template` for this set."""

    @model_validator(mode="before")
    @classmethod
    def _from_source(cls, raw: Any) -> Any:
        return dict(raw) if isinstance(raw, DataSource) else raw


Sources = Annotated[
    Annotated[DataSource, Tag("one")]
    | Annotated[
        list[Annotated[MixedSource, Mark.SHORT_FOR_PATH]], Field(min_length=1), Tag("several")
    ],
    Discriminator(lambda given: "several" if isinstance(given, list) else "one"),
    Mark.SHORT_FOR_PATH,
]


class DataSettings(Settings):
    train: Annotated[Sources | None, Mark.UNRECORDED] = None
    """The training data, or a list of data sets to mix. Required, unless rows are in memory."""
    eval: Annotated[Sources | None, Mark.UNRECORDED, Effect.EVALUATION, Mark.SAME_IN_ALL_TRIALS] = (
        None
    )
    """The held-out data, or a list of data sets to concatenate."""
    eval_fraction: Annotated[
        Annotated[float, Field(gt=0, lt=1)] | None, Mark.SAME_IN_ALL_TRIALS
    ] = None
    """Hold out this share of `train`, as an alternative to `eval`. A prompt's rows stay
    together, and every algorithm holds out the same ones."""
    eval_sets: Annotated[
        dict[str, Sources], Mark.UNRECORDED, Effect.EVALUATION, Mark.SAME_IN_ALL_TRIALS
    ] = Field(default_factory=dict)
    """More held-out sets, as `{name: source}`. Their metrics are `eval/<name>/...`."""
    format: Format = "auto"
    """The dataset format. auto: detected from the columns."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Maps our column names to yours, such as `{prompt: article, completion: summary}`."""
    system_prompt: Annotated[Text | None, Mark.VERBATIM] = None
    """A system prompt for rows that have none."""
    prompt_template: Annotated[PromptTemplate | None, Mark.VERBATIM] = None
    """Builds the prompt from columns: `"summarize: {article}"`. `{{` and `}}` are plain braces."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the chat template."""
    template_date: Annotated[Text | None, Mark.UNRECORDED] = None
    """The date for a chat template that prints it, such as `2026-01-31`. null: when the run first
    started."""
    max_prompt_tokens: Count | Auto = "auto"
    """The longest prompt. auto: what the model's context allows. When sampling, the context must
    also hold a `rollout.max_new_tokens` that you set."""
    max_response_tokens: Count | Auto = "auto"
    """The longest response, for offline algorithms. auto: what the context allows."""
    truncate: Literal["auto", "left", "right", "drop"] = "auto"
    """The side on which a long prompt is [truncated](data.md#long-rows); `drop` leaves a long row
    out. auto: `left` if you set either limit above, and otherwise `drop`."""
    max_dropped: Annotated[Share, Effect.NOTHING] = 0.05
    """The share of the rows that may be left out, for any cause. Above it the run is refused."""
    answer_phrase: Annotated[Text | None, Mark.VERBATIM] = None
    """Replaces GSM8K's `####`, for example with `"The final answer is "`."""
    chunk_chars: Count = 2000
    """Raw text is split into chunks of this many characters."""
    chunk_overlap: Whole = 0
    """Characters that a chunk shares with the one before."""
    chunk_prefix: Annotated[str, Mark.VERBATIM] = ""
    """Text to put before each chunk. It is not in the loss."""

    _longest_prompt: int = PrivateAttr(0)

    @property
    def longest_prompt(self) -> int:
        """In tokens, of the prompts to sample from; 0 until they are read. It is never stored."""
        return self._longest_prompt

    def with_longest_prompt(self, tokens: int) -> Self:
        measured = self.model_copy()
        measured._longest_prompt = tokens
        return measured

    @property
    def truncates(self) -> bool:
        """Whether a long row is cut, and not left out."""
        if self.truncate == "auto":
            return self.max_prompt_tokens != "auto" or self.max_response_tokens != "auto"
        return self.truncate != "drop"

    @property
    def holds_out(self) -> bool:
        return bool(self.eval or self.eval_fraction or self.eval_sets)

    @property
    def weights(self) -> list[float] | None:
        """Of the data sets in `train`, if they are mixed by weight."""
        given = [source.weight for source in self.train] if isinstance(self.train, list) else []
        if all(weight is None for weight in given):
            return None
        return [1.0 if weight is None else weight for weight in given]

    @field_validator("format", mode="before")
    @classmethod
    def _by_any_name(cls, given: Any) -> Any:
        if not isinstance(given, str):
            return given
        name = given.lower().replace("-", "_").replace(" ", "_")
        return {"sharegpt": "vicuna", "text": "raw_text"}.get(name, name)

    @field_validator("eval_sets", mode="before")
    @classmethod
    def _named_sets(cls, given: Any) -> Any:
        """null leaves a set out, so that an override can."""
        if not isinstance(given, dict):
            return given or {}
        for name in given:
            if not re.fullmatch(r"\w[\w-]*", str(name)):
                raise ValueError(f"'{name}' names metrics, so use letters, digits, _ and -")
        return {name: source for name, source in given.items() if source is not None}

    @field_validator("template_date")
    @classmethod
    def _is_a_date(cls, text: str | None) -> str | None:
        return text and datetime.fromisoformat(text).isoformat()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.eval and self.eval_fraction:
            raise ValueError("give eval or eval_fraction, not both")
        if self.weights and not any(self.weights):
            raise ValueError("every weight in train is 0")
        lists = [
            held_out
            for held_out in (self.eval, *self.eval_sets.values())
            if isinstance(held_out, list)
        ]
        if any(source.weight is not None for sources in lists for source in sources):
            raise ValueError("only the data sets in train have a weight")
        if self.chunk_overlap >= self.chunk_chars:
            raise ValueError("chunk_overlap should be less than chunk_chars")
        return self
