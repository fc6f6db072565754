"""Several data sets in one run."""

import random
from collections import Counter
from itertools import accumulate
from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.data.shuffling import mixed_rows_at
from ray_rlhf.data.split import split_rows
from tests import kit


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_hold_at_every_step_and_each_set_has_its_own_epochs(seed):
    draw = random.Random(seed)
    sizes = [draw.randint(1, 9) for _ in range(draw.randint(1, 5))]
    weights = [1, *(draw.choice([0, 0.05, 1, 2.5, 30]) for _ in sizes[1:])]
    count = draw.randint(1, 9)
    rows = [row for n in range(1, 40) for row in mixed_rows_at(sizes, weights, n, count, seed)]
    assert rows == mixed_rows_at(sizes, weights, 1, 39 * count, seed)
    for size, weight, end in zip(sizes, weights, accumulate(sizes), strict=True):
        own = range(end - size, end)
        for taken, seen in enumerate(accumulate(row in own for row in rows), 1):
            assert abs(seen - taken * weight / sum(weights)) <= len(sizes) / 2 * bool(weight)
        order = [row for row in rows if row in own]
        for at in range(0, len(order) - size + 1, size):
            assert sorted(order[at : at + size]) == list(own)


def test_a_reward_tells_the_sets_apart_and_other_weights_do_not_resume(project):
    Path("sums.csv").write_text("q,answer\nwhat,2\nthe sea,3\n")
    mix = "data.train=[{path: sums.csv, weight: 3, columns: {prompt: q}}, prompts.jsonl]"
    given, seen = [mix, "cluster.inline=true", "data.eval=null", "train.steps=2"], Counter()

    def reward(responses, data_source, answer):
        seen.update(zip(data_source, map(bool, answer), strict=True))
        return list(map(len, responses))

    ray_rlhf.train("tiny.yaml", given, rewards=reward)
    assert seen == {("sums", True): 24, ("prompts", False): 8}
    changed = [*given, "data.train.1.weight=2", "train.steps=3"]
    with pytest.raises(ray_rlhf.InputError, match=r"weights was \[0.75, 0.25\]"):
        ray_rlhf.train("tiny.yaml", changed, rewards=reward)


def test_a_set_is_named_by_its_setting_its_rows_or_its_file(project):
    for folder in "ab":
        Path(folder).mkdir()
        kit.write_lines(Path(folder, "train.jsonl"), [{"prompt": "x"}])
    kit.write_lines(Path("own.jsonl"), [{"prompt": "x", "data_source": "theirs"}])
    sets = "[a/train.jsonl, b/train.jsonl, own.jsonl, {path: own.jsonl, name: ours}]"
    config = ray_rlhf.load_config("tiny.yaml", [f"data.train={sets}", f"data.eval={sets}"])
    split = split_rows(config)
    for items in split.train(), split.eval:
        names = [item.columns["data_source"] for item in items]
        assert names == ["a/train", "b/train", "theirs", "ours"]


def test_a_weighted_set_with_no_usable_row_is_an_error(project):
    kit.write_lines(Path("blank.jsonl"), [{"prompt": "the", "response": ""}])
    with pytest.raises(ray_rlhf.InputError, match="no row of blank is left"):
        ray_rlhf.train(
            "offline.yaml",
            ["data.train=[rows.jsonl, {path: blank.jsonl, weight: 1}]", "data.max_dropped=1"],
        )
