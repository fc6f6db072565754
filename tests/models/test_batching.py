import random
from itertools import groupby

import pytest

from ray_rlhf.models.batching import KEYS_PER_TOKEN, packed_micro_batches, pad, padded_micro_batches


@pytest.mark.parametrize("seed", range(20))
def test_padded_batches_hold_each_row_once_and_within_the_budget(seed):
    rng = random.Random(seed)
    lengths = [rng.randint(1, 60) for _ in range(40)]
    rows, budget = rng.sample(range(40), rng.randint(1, 40)), rng.randint(1, 300)
    batches = padded_micro_batches(rows, lengths, budget)
    assert sorted(row for batch in batches for row in batch) == sorted(rows)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[row] for row in batch) <= budget


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_the_mask_gives_the_rows_back_even_where_they_hold_the_pad(seed, left):
    rng = random.Random(seed)
    rows = [rng.choices(range(3), k=rng.randint(1, 9)) for _ in range(6)]
    ids, mask = pad(rows, left=left, fill=0)
    assert [row[real].tolist() for row, real in zip(ids, mask, strict=True)] == rows
    assert mask[:, -1 if left else 0].all()


@pytest.mark.parametrize("seed", range(20))
def test_packed_batches_count_a_shared_prefix_once_and_keep_a_prompts_rows_together(seed):
    rng = random.Random(seed)
    prompts = [(0,) * rng.randint(1, 5) + (rng.randrange(2),) for _ in range(40)]
    lengths = [len(prompt) + rng.randint(1, 9) for prompt in prompts]
    rows, budget = rng.sample(range(40), rng.randint(1, 40)), rng.randint(1, 150)
    batches = packed_micro_batches(rows, lengths, budget, prompts)
    assert sorted(row for batch in batches for row in batch) == sorted(rows)
    for batch in (batch for batch in batches if len(batch) > 1):
        prefixes = {prompts[row][: at + 1] for row in batch for at in range(len(prompts[row]))}
        assert len(prefixes) + sum(lengths[row] - len(prompts[row]) for row in batch) <= budget
        assert sum(lengths[row] for row in batch) <= KEYS_PER_TOKEN * budget
    order = [prompts[row] for batch in batches for row in batch]
    assert len(list(groupby(order))) == len(set(order))
