"""No prompt is both trained on and held out."""

import random
from pathlib import Path

import pytest

from ray_rlhf import InputError
from ray_rlhf.data.shuffling import drawn
from ray_rlhf.data.split import split_rows
from tests import kit

ENV = {"path": "game.py:Game"}


def sides(rows, method="sft", held_out=None, seed=0, env=None, **data):
    """The items that are trained on, held out, and dropped."""
    config = kit.settings(algorithm={"name": method}, data=data, seed=seed, env=env)
    split = split_rows(config, rows, held_out)
    train = list(split.train())
    kept = [item for item in train if not item.dropped]
    return kept, split.eval, [item for item in train if item.dropped]


def column(items, name):
    return [item.columns[name] for item in items]


def texts(items):
    return [item.replies[0][0]["content"] for item in items]


@pytest.mark.parametrize("seed", range(10))
def test_a_fraction_is_split_by_prompt_and_alike_for_every_algorithm(seed):
    rng = random.Random(seed)
    prompts = [f"q{n}" for n in range(30) for _ in range(rng.choice([1, 1, 2, 6]))]
    rng.shuffle(prompts)
    rows = [
        {"prompt": rng.choice([text, f"{text}\n", kit.chat(text)]), "asks": text, "id": n}
        | {"response": f"r{n}", "reward": n, "chosen": f"r{n}", "rejected": "no"}
        for n, text in enumerate(prompts)
    ]
    fraction, found = rng.choice([0.1, 0.3, 0.8]), []
    for method in ("sft", "grpo", "dpo", "kto", "ilql"):
        train, held_out, dropped = sides(rows, method, seed=seed, eval_fraction=fraction)
        assert not dropped and len(train) + len(held_out) == len(rows)
        assert set(column(train, "asks")).isdisjoint(column(held_out, "asks"))
        assert abs(len(held_out) - fraction * len(rows)) <= 3.5
        found.append(column(held_out, "id"))
    assert found == [found[0]] * 5


@pytest.mark.parametrize(("count", "fraction", "held"), [(50, 0.2, 10), (2, 0.01, 1), (3, 0.99, 2)])
def test_where_prompts_differ_the_rows_are_drawn_by_number(count, fraction, held):
    rows = [{"prompt": str(n), "id": n} for n in range(count)]
    _, held_out, _ = sides(rows, "grpo", seed=3, eval_fraction=fraction)
    assert column(held_out, "id") == sorted(drawn(count, held, 3))


def test_algorithms_that_read_other_columns_hold_out_the_same_rows():
    rows = [
        {"prompt": f"q{n // 2}", "messages": kit.chat(f"q{n // 2}", "a", f"r{n}", "b"), "id": n}
        for n in range(20)
    ]
    sft, grpo = (sides(rows, method, eval_fraction=0.3)[1] for method in ("sft", "grpo"))
    assert column(sft, "id") == column(grpo, "id") and len(sft) == 6


def test_a_prompt_that_most_rows_have_is_not_the_held_out_share():
    rows = ["common"] * 90 + [f"q{n}" for n in range(10)]
    for seed in range(10):
        assert len(sides(rows, "grpo", seed=seed, eval_fraction=0.05)[1]) == 5
    with pytest.raises(InputError, match="two rows with different prompts"):
        sides(["common"] * 9, "grpo", eval_fraction=0.5)


def test_a_row_for_each_turn_keeps_a_conversation_on_one_side():
    turns = [kit.chat(*(f"{n}{word}" for word in "abcdef")) for n in range(10)]
    rows = [{"messages": turns[n][:end], "id": n} for n in range(10) for end in (6, 2, 4)]
    train, held_out, dropped = sides(rows, eval_fraction=0.3)
    assert not dropped and len(held_out) == 9
    assert set(column(train, "id")).isdisjoint(column(held_out, "id"))


def test_a_conversation_overlaps_if_a_held_out_turn_is_in_its_loss():
    conversations = ("q", "a", "r", "b"), ("s", "c"), ("hi", "hello", "u", "d")
    rows = [{"messages": kit.chat(*said), "id": n} for n, said in enumerate(conversations)]
    others = ("q", "other"), ("s", "c", "t", "e"), ("hi", "hello", "v", "f")
    held_out = [{"messages": kit.chat(*said)} for said in others]
    assert column(sides(rows, "sft", held_out)[2], "id") == [0, 1]
    assert not sides(rows, "grpo", held_out)[2]


def test_rows_of_any_held_out_set_leave_the_training_sets_and_are_counted(project):
    kit.write_lines(Path("a.jsonl"), [{"prompt": f"q{n}"} for n in range(100)])
    kit.write_lines(Path("b.jsonl"), [{"question": "q3", "answer": "4"}, {"prompt": "own"}])
    kit.write_lines(Path("c.jsonl"), [{"messages": kit.chat("q1", "a")}, {"prompt": "q2"}])
    Path("d.txt").write_text("q3\n")
    given = "data={train: [a.jsonl, b.jsonl], eval: c.jsonl, eval_sets: {hard: d.txt}}"
    shown = kit.command("data", "tiny.yaml", given, "eval.max_rows=1", "--json")
    assert "98 rows to train on" in shown.stderr
    assert "4 dropped, as the prompt is also held out" in shown.stderr
    assert not any(f"q{n}\\n" in shown.stdout for n in (1, 2, 3)) and "q4\\n" in shown.stdout


def test_one_folder_cannot_be_both(project):
    Path("set").mkdir()
    kit.write_lines(Path("set/rows.jsonl"), kit.ROWS)
    refusal = kit.command("train", "offline.yaml", "data={train: set, eval: set}", status=2).stderr
    assert "also held out (data.eval_fraction" in " ".join(refusal.split())


@pytest.mark.parametrize(
    ("method", "env", "prompts"),
    [("grpo", ENV, ["play", "go on"]), ("grpo", ENV, [""]), ("sft", None, ["Write a poem."])],
)
def test_where_the_prompt_says_nothing_the_other_columns_tell_rows_apart(method, env, prompts):
    rows = [{"prompt": prompts[n % len(prompts)], "response": f"r{n}"} for n in range(10)]
    train, held_out, dropped = sides(rows * 2, method, env=env, eval_fraction=0.3)
    assert (len(train), len(held_out), len(dropped)) == (14, 6, 0)
    assert set(column(train, "response")).isdisjoint(column(held_out, "response"))
    assert column(sides(rows[:6], method, rows[5:], env=env)[2], "response") == ["r5"]


@pytest.mark.parametrize("env", [ENV, {"agent": "mine.py:solve"}])
def test_with_an_environment_one_question_under_two_ids_is_on_one_side(env):
    rows = [{"question": f"q{n // 2}", "id": n} for n in range(20)]
    train, held_out, _ = sides(rows, "grpo", env=env, eval_fraction=0.3)
    assert len(held_out) == 6
    assert set(column(train, "question")).isdisjoint(column(held_out, "question"))
    assert column(sides(rows[:19], "grpo", rows[19:], env=env)[2], "id") == [18]


def test_raw_text_is_held_out_by_its_chunks_with_no_character_in_both():
    book = "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    chunking = {"chunk_chars": 20, "chunk_overlap": 5, "eval_fraction": 0.3}
    train, held_out, dropped = sides([{"text": book}] * 2, **chunking)
    assert (len(train), len(held_out), len(dropped)) == (28, 12, 0) and all(texts(held_out))
    assert set("".join(texts(train))).isdisjoint("".join(texts(held_out)))
    assert texts(sides([{"text": "ab"}, {"text": "cd"}], "sft", [{"text": "cd"}])[2]) == ["cd"]
    with pytest.raises(InputError, match="less than half"):
        sides([{"text": book}], **chunking | {"chunk_overlap": 10})


def test_templated_texts_are_held_out_by_what_comes_before_their_answers():
    rows = [{"text": f"<s>[INST] q{n // 4} [/INST] a{n}</s>"} for n in range(20)]
    train, held_out, _ = sides(rows, eval_fraction=0.4)
    asked = [{text.split()[1] for text in texts(items)} for items in (train, held_out)]
    assert list(map(len, asked)) == [3, 2]
