"""Padding token ids, and packing rows into micro-batches under a token budget."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


def length_mask(lengths: Sequence[int]) -> Tensor:
    """[rows, longest], true at each row's first `length` places."""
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


def pack(rows: Iterable[int], lengths: Sequence[int], budget: int) -> list[list[int]]:
    """Rows of like length in batches of at most `budget` padded tokens, or else of one row."""
    batches: list[list[int]] = []
    for row in sorted(rows, key=lambda row: -lengths[row]):
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= budget:
            batches[-1].append(row)
        else:
            batches.append([row])
    return batches
