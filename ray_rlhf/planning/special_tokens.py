"""Resolving `model.special_tokens` from the tokens that a run's rows use."""

from collections.abc import Iterable

from ray_rlhf.config.algorithms import SFTSettings
from ray_rlhf.config.settings import Config
from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Prompt, Tokens, TrainingExample
from ray_rlhf.data.tokenized import HeldOut, TokenizedData
from ray_rlhf.models.loading.base import Base
from ray_rlhf.models.loading.cache import load_cached


def special_tokens(config: Config, base: Base, data: TokenizedData) -> list[str] | None:
    """The setting's value. `auto` is the added tokens that lack embeddings or are in SFT's loss.

    Tokens outside the loss are left out, since a trained model has never predicted its BOS either.
    """
    tokenizer, given, rows = base.tokenizer, config.model.special_tokens, base.embedded_tokens
    added, is_sft = set(tokenizer.added_tokens_decoder), isinstance(config.algorithm, SFTSettings)
    if not is_sft and max([len(tokenizer) - 1, *added]) < rows:
        return None if given == "auto" else given
    used, in_loss = load_cached("used tokens", data.train.digest, lambda: _ids_in(data.train))
    used = used | _ids_in(rows_of(data.held_out))[0]
    if given != "auto":
        _refuse_unembedded(base, used)
        return given
    _refuse_unembedded(base, used - added)
    wanted = {token for token in used & added if token >= rows or (is_sft and token in in_loss)}
    return tokenizer.convert_ids_to_tokens(sorted(wanted)) or None


def lacks_rows(base: Base, tokens: list[str] | None) -> bool:
    ids = base.tokenizer.convert_tokens_to_ids(tokens or [])
    return max(ids, default=0) >= base.embedded_tokens


def check_embedded(base: Base, rows: Iterable[Prompt | TrainingExample]) -> None:
    """Refuse rows that a finished model cannot read."""
    _refuse_unembedded(base, _ids_in(rows)[0])


def rows_of(held_out: HeldOut) -> list[Prompt | TrainingExample]:
    sets = held_out.by_prefix().values()
    return [row for rows in sets for part in (rows.prompts, rows.examples) for row in part]


def _refuse_unembedded(base: Base, ids: set[int]) -> None:
    rows = base.embedded_tokens
    if beyond := sorted(token for token in ids if token >= rows):
        names = " ".join(base.tokenizer.convert_ids_to_tokens(beyond[:5]))
        raise InputError(
            f"the rows have tokens beyond the {rows:,} that {base.model.name_or_path} embeds: "
            f"{names}. Training gives embeddings to a tokenizer's added tokens, with "
            "model.special_tokens=auto"
        )


def _ids_in(rows: Iterable[Prompt | TrainingExample]) -> tuple[set[int], set[int]]:
    """All of the rows' tokens, and those that are in the loss."""
    used, in_loss = set[int](), set[int]()
    for row in rows:
        for tokens in [Tokens(row.ids, [])] if isinstance(row, Prompt) else row.sequences:
            used.update(tokens.ids)
            in_loss.update(tokens.scored)
    return used, in_loss
