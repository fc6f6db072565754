"""Padding token ids, and packing rows into micro-batches under a token budget."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Stem = tuple[int, ...]  # the tokens at a row's start, which other rows may share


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


def by_stem(rows: Iterable[int], lengths: Sequence[int], stems: Sequence[Stem]) -> list[list[int]]:
    """The rows of each stem, longest first."""
    families: dict[Stem, list[int]] = {}
    for row in sorted(rows, key=lambda row: -lengths[row]):
        families.setdefault(stems[row], []).append(row)
    return list(families.values())


def pack_flat(
    rows: Iterable[int], lengths: Sequence[int], budget: int, stems: Sequence[Stem]
) -> list[list[int]]:
    """The same for flat batches, which hold a stem once. Its rows stay together if they fit.

    Attention alone still pads, to at most twice the budget.
    """

    def fits(batch: list[int]) -> bool:
        tails = sum(lengths[row] - len(stems[row]) for row in batch)
        flat = tails + sum(map(len, {stems[row] for row in batch}))
        return flat <= budget and len(batch) * max(lengths[row] for row in batch) <= 2 * budget

    batches: list[list[int]] = []
    for family in by_stem(rows, lengths, stems):
        for part in [family] if fits(family) else [[row] for row in family]:
            if batches and fits(batches[-1] + part):
                batches[-1] += part
            else:
                batches.append(part)
    return batches
