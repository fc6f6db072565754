import random

import pytest

from ray_rlhf import InputError
from ray_rlhf.data.shuffling import rows_at
from tests import kit, tiny

BASE, CHAT = tiny.tokenizer(), tiny.chat_tokenizer()


@pytest.fixture
def seen(build):
    def seen(row, tokenizer=BASE, **options):
        return tokenizer.decode(build([row], "ppo", tokenizer, **options).train[0].ids)

    return seen


def test_one_start_token_where_tokenizer_and_template_both_add_it(seen):
    assert seen("hi", CHAT) == "<start>[user]hi<end>[assistant]"
    assert seen("<start>hi", tiny.tokenizer("<start> $A")) == "<start>hi"


def test_an_end_token_closes_only_an_encoders_prompt(seen):
    closing = tiny.tokenizer("$A <end>")
    assert (seen("hi", closing), seen("hi", closing, seq2seq=True)) == ("hi", "hi<end>")


def test_messages_and_a_system_prompt(seen):
    found = seen(kit.chat("a", "b"), CHAT, system_prompt="s")
    assert found == "<start>[system]s<end>[user]a<end>[assistant]b"


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"question": "two and two?", "answer": "#### 4"}, "#### 4"),
        ({"prompt": kit.chat("two and two?"), "reward_model": {"ground_truth": "4"}}, "4"),
    ],
)
def test_maths_rows_keep_their_answer_for_the_rewards(build, row, gold):
    (prompt,) = build([row], "ppo").train
    assert (prompt.text, prompt.columns["answer"]) == ("two and two?", gold)


def test_columns_and_templates(seen):
    assert seen({"article": "a {b}"}, columns={"prompt": "article"}) == "a {b}"
    assert seen({"article": "a {b}"}, prompt_template="{{sum}}: {article}") == "{sum}: a {b}"


def test_a_column_reaches_the_rewards_as_it_was_given(build):
    rows = [{"prompt": "a", "x": (1, 2)}, {"prompt": "b", "y": b"\xff"}, {"prompt": "c", "x": "07"}]
    found = [(one.columns["x"], one.columns["y"]) for one in build(rows, "ppo").train]
    assert found == [((1, 2), None), (None, b"\xff"), ("07", None)]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seed", range(10))
def test_truncation_cuts_the_users_text_and_never_the_templates(build, seed, side):
    rng = random.Random(seed)
    text = "".join(rng.choices(["the ", "film ", "é", "🙂", "x"], k=80))
    limit = rng.randint(40, 70)
    options = dict(max_prompt_tokens=limit, prompt_template="Q: {a}?", truncate=side)
    sets = build([{"a": text}], "ppo", **options)
    head, tail = "<start>[user]Q: ", "?<end>[assistant]"
    shown = CHAT.decode(sets.train[0].ids)
    left = shown[len(head) : -len(tail)]
    assert shown == head + left + tail and sets.counts.shortened.total() == 1
    assert limit - 5 <= len(sets.train[0].ids) <= limit
    assert text.endswith(left) if side == "left" else text.startswith(left)


def test_a_long_conversation_loses_its_oldest_exchanges_whole(seen):
    found = seen(kit.chat("x" * 90, "b", "c", "d", "e"), CHAT, max_prompt_tokens=60)
    assert found == "<start>[user]c<end>[assistant]d<end>[user]e<end>[assistant]"


def test_dropped_rows_are_counted(build):
    sets = build(
        ["a", "x" * 50], "ppo", BASE, max_prompt_tokens=10, truncate="drop", max_dropped=0.5
    )
    assert [prompt.text for prompt in sets.train] == ["a"]
    assert sets.describe()[1].startswith("1 dropped") and sets.describe()[1].endswith("row 2")


def test_eval_fraction_holds_the_same_rows_out_for_every_method(build):
    rows = [{"prompt": letter, "chosen": "x", "rejected": "y"} for letter in "abcdefghij"]
    sets = build(rows, "ppo", BASE, eval_fraction=0.3)
    held = [prompt.text for prompt in sets.held_out.prompts]
    assert len(held) == 3
    assert sorted([*(prompt.text for prompt in sets.train), *held]) == list("abcdefghij")
    examples = build(rows, "dpo", BASE, eval_fraction=0.3).held_out.examples
    assert [BASE.decode(example.sequences[0].ids[0]) for example in examples] == held


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["a", {"text": "b"}], {}, "row 2: the columns found are text, but those needed are"),
        (["a", {"prompt": " ", "id": 1}], {}, "row 2: the prompt is empty"),
        (["\ud83d"], {}, "row 1: the text is not valid Unicode"),
        ([kit.chat("a")], {"tokenizer": BASE}, "row 1: a conversation needs a chat template"),
        ([[{"from": "human"}]], {}, "row 1: a message should have"),
        (["x" * 50], {"max_prompt_tokens": 10, "truncate": "drop"}, "no row is left to train on"),
        (["a"], {"max_prompt_tokens": 3}, "the templates and the system prompt alone"),
    ],
)
def test_a_bad_row_is_named(build, rows, options, message):
    with pytest.raises(InputError, match=message):
        build(rows, "ppo", **options)


@pytest.mark.parametrize(("size", "count"), [(12, 4), (12, 5), (12, 30)])
def test_the_stream_gives_each_row_once_a_pass_in_a_new_order(size, count):
    stream = [row for step in range(1, 13) for row in rows_at(range(size), step, count, seed=1)]
    passes = [tuple(stream[at : at + size]) for at in range(0, len(stream), size)]
    assert all(sorted(one) == list(range(size)) for one in passes)
    assert len(set(passes)) == len(passes)
