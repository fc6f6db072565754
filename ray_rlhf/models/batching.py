"""Padding token ids, and grouping rows into micro-batches under a token budget."""

from collections.abc import Iterable, Sequence
from itertools import groupby

import torch
from torch import Tensor

from ray_rlhf.text.prefixes import Ids, common_length

# FlashAttention is given a copy of a shared prefix's keys for each row. So the rows of a packed
# batch, each counted unshared, may hold this many times its budget of tokens.
KEYS_PER_TOKEN = 8


def length_mask(lengths: Sequence[int]) -> Tensor:
    """[rows, longest], true at each row's first `length` positions."""
    return torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]


def pad(
    rows: Sequence[Sequence[int]], *, left: bool = False, fill: int = 0
) -> tuple[Tensor, Tensor]:
    """Ids and their mask. The mask comes from the lengths, so any token may serve as padding."""
    mask = length_mask([len(row) for row in rows])
    if left:
        mask = mask.flip(1)
    ids = torch.full(mask.shape, fill, dtype=torch.long)
    ids[mask] = torch.tensor([token for row in rows for token in row], dtype=torch.long)
    return ids, mask


def padded_micro_batches(
    rows: Iterable[int], lengths: Sequence[int], budget: int
) -> list[list[int]]:
    """Batches of similar lengths, with at most `budget` tokens after padding, or only one row."""
    batches: list[list[int]] = []
    for row in sorted(rows, key=lambda row: -lengths[row]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= budget:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches


def by_prompt(rows: Iterable[int], prompts: Sequence[Ids]) -> list[int]:
    """Sort the rows so that those which share a prefix are neighbours."""
    return sorted(rows, key=lambda row: (prompts[row], row))


def packed_micro_batches(
    rows: Iterable[int], lengths: Sequence[int], budget: int, prompts: Sequence[Ids]
) -> list[list[int]]:
    """Batches of at most `budget` tokens, where a shared prefix counts once, or of only one row.

    The rows of one prompt stay together if they fit.
    """
    batches: list[list[int]] = []
    tokens = keys = 0  # of the last batch
    for prompt, members in groupby(by_prompt(rows, prompts), prompts.__getitem__):
        group = list(members)
        unshared = sum(lengths[row] for row in group)
        fits = (
            unshared - (len(group) - 1) * len(prompt) <= budget
            and unshared <= KEYS_PER_TOKEN * budget
        )
        for part in [group] if fits else [[row] for row in group]:
            unshared = sum(lengths[row] for row in part)
            own_tokens = unshared - (len(part) - 1) * len(prompt)
            added = own_tokens - (common_length(prompts[batches[-1][-1]], prompt) if batches else 0)
            if batches and tokens + added <= budget and keys + unshared <= KEYS_PER_TOKEN * budget:
                batches[-1] += part
                tokens, keys = tokens + added, keys + unshared
            else:
                batches.append(part)
                tokens, keys = own_tokens, unshared
    return batches
