"""A run's prompts: encoded, cut to length, and split into those to train and to evaluate on."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ray_rlhf.config.settings import Config
from ray_rlhf.data.encoding import PromptEncoder, shorten
from ray_rlhf.data.layouts import draft, named_values
from ray_rlhf.data.rows import Row
from ray_rlhf.data.stream import Purpose
from ray_rlhf.errors import InputError
from ray_rlhf.records import Prompt


@dataclass(frozen=True)
class PromptSets:
    train: list[Prompt]
    eval: list[Prompt]
    limit: int
    shortened: int
    dropped: int


def build_prompts(
    config: Config, train: list[Row], held_out: list[Row], encoder: PromptEncoder, limit: int
) -> PromptSets:
    if fraction := config.data.eval_fraction:
        if len(train) < 2:
            raise InputError("data.eval_fraction needs at least two rows to split")
        count = min(max(round(fraction * len(train)), 1), len(train) - 1)
        train, held_out = _draw(train, count, config.seed)
    if len(held_out) > config.eval.max_rows:
        _, held_out = _draw(held_out, config.eval.max_rows, seed=0)  # the same rows in every run

    counts: Counter[str] = Counter()
    sets = [_encode_rows(rows, encoder, limit, counts) for rows in (train, held_out)]
    # A reward may read any column, so a row that lacks one has None there.
    blank = dict.fromkeys(name for prompts in sets for prompt in prompts for name in prompt.columns)
    filled = [[replace(p, columns=blank | p.columns) for p in prompts] for prompts in sets]
    return PromptSets(filled[0], filled[1], limit, counts["shortened"], counts["dropped"])


def _draw(rows: list[Row], count: int, seed: int) -> tuple[list[Row], list[Row]]:
    """The rest, and `count` rows drawn at random."""
    order = np.random.default_rng((seed, Purpose.SPLIT)).permutation(len(rows))
    return [rows[i] for i in sorted(order[count:])], [rows[i] for i in sorted(order[:count])]


def _encode_rows(
    rows: list[Row], encoder: PromptEncoder, limit: int, counts: Counter[str]
) -> list[Prompt]:
    prompts = [prompt for row in rows if (prompt := _encode_row(row, encoder, limit, counts))]
    if rows and not prompts:
        raise InputError(
            f"no prompt is left: {rows[0].origin} and every other row is longer than {limit} "
            "tokens; raise data.max_prompt_tokens or change data.truncate"
        )
    return prompts


def _encode_row(
    row: Row, encoder: PromptEncoder, limit: int, counts: Counter[str]
) -> Prompt | None:
    settings = encoder.settings
    values = named_values(row, settings)
    text = draft(row, values, settings)
    content = text.assemble(text.pieces)
    try:
        ids: list[int] | None = encoder(content)
    except InputError as error:
        raise InputError(f"{row.origin}: {error}") from None
    except TypeError:  # what tokenizers raises for a lone surrogate, such as half an emoji
        raise InputError(f"{row.origin}: the prompt is not valid Unicode") from None
    if not ids:
        raise InputError(f"{row.origin}: the prompt has no tokens")

    if len(ids) > limit:
        if settings.truncate == "drop":
            counts["dropped"] += 1
            return None
        counts["shortened"] += 1
        ids = shorten(
            encoder.tokenizer,
            text.pieces,
            lambda pieces: encoder(text.assemble(pieces)),
            limit,
            from_left=settings.truncate == "left",
        )
        if ids is None:
            raise InputError(
                f"{row.origin}: the templates and the system prompt alone fill the {limit} tokens "
                "that a prompt may have; raise data.max_prompt_tokens"
            )
    columns = {name: value for name, value in values.items() if name != "prompt"}
    return Prompt(content, ids, columns, continued=not (encoder.chat or encoder.seq2seq))
