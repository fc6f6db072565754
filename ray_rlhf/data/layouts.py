"""Finding the prompt in a row, whichever layout the row has."""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ray_rlhf.config.settings import DataSettings
from ray_rlhf.data.rows import Row
from ray_rlhf.errors import InputError
from ray_rlhf.records import Messages


@dataclass(frozen=True)
class Draft:
    """A prompt, with the user's text kept apart from what surrounds it, so that it can be cut."""

    pieces: list[str]  # in the order in which they give way
    assemble: Callable[[Sequence[str]], str | Messages]


def named_values(row: Row, settings: DataSettings) -> dict[str, Any]:
    """The row's values, with those that `data.columns` maps under our names too."""
    for theirs in settings.columns.values():
        _require(row, row.values, theirs, "which data.columns names")
    return row.values | {ours: row.values[theirs] for ours, theirs in settings.columns.items()}


def draft(row: Row, values: dict[str, Any], settings: DataSettings) -> Draft:
    if settings.prompt_template:
        return _templated(row, values, settings.prompt_template)
    column = "prompt"
    if settings.format == "gsm8k":
        _require(row, values, "answer", "which the gsm8k format needs")
        column = "question"
    elif (
        settings.format == "auto" and "prompt" not in values and {"question", "answer"} <= {*values}
    ):
        column = "question"
    _require(row, values, column, f"so name one with data.columns.{column} or data.prompt_template")

    prompt = values[column]
    if isinstance(prompt, str) and prompt.strip():
        return Draft([prompt], lambda pieces: pieces[0])
    if isinstance(prompt, list) and prompt:
        return _conversation(row, prompt, from_left=settings.truncate == "left")
    raise InputError(f"{row.origin}: '{column}' should be text or messages, not {prompt!r:.80}")


def _templated(row: Row, values: dict[str, Any], template: str) -> Draft:
    fields = [name for _, name, _, _ in string.Formatter().parse(template) if name]
    for name in fields:
        _require(row, values, name, "which data.prompt_template names")
        if not isinstance(values[name], str | int | float):
            raise InputError(f"{row.origin}: '{name}' should be text, not {values[name]!r:.80}")
    texts = {name: str(values[name]) for name in fields}
    names = sorted(texts, key=lambda name: -len(texts[name]))
    return Draft(
        [texts[name] for name in names],
        lambda pieces: template.format_map(dict(zip(names, pieces, strict=True))),
    )


def _conversation(row: Row, messages: Messages, from_left: bool) -> Draft:
    for message in messages:
        if not isinstance(message, dict) or not all(
            isinstance(message.get(key), str) for key in ("role", "content")
        ):
            raise InputError(
                f"{row.origin}: a message should have text under 'role' and 'content', "
                f"not {message!r:.80}"
            )
    turns = [index for index, message in enumerate(messages) if message["role"] != "system"]
    turns = turns if from_left else turns[::-1]

    def assemble(pieces: Sequence[str]) -> Messages:
        cut = dict(zip(turns, pieces, strict=True))
        return [m | {"content": cut.get(index, m["content"])} for index, m in enumerate(messages)]

    return Draft([messages[index]["content"] for index in turns], assemble)


def _require(row: Row, values: dict[str, Any], column: str, why: str) -> None:
    if column not in values:
        found = ", ".join(map(str, row.values)) or "none"
        raise InputError(f"{row.origin}: no column '{column}', {why} (it has {found})")
