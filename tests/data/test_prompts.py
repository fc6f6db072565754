import random

import pytest

from ray_rlhf import InputError
from ray_rlhf.data.encoding import PromptEncoder
from ray_rlhf.data.prompts import build_prompts
from ray_rlhf.data.rows import given_rows
from ray_rlhf.data.stream import prompts_at
from tests import kit, tiny

BASE = tiny.tokenizer()
CHAT = tiny.tokenizer("<start> $A", chat_template=tiny.CHAT)


def build(rows, tokenizer=BASE, limit=200, seq2seq=False, **data):
    config = kit.settings(data=data)
    encoder = PromptEncoder(tokenizer, config.data, seq2seq)
    return build_prompts(config, given_rows(rows, "data"), [], encoder, limit)


def seen(row, tokenizer=BASE, **options):
    return tokenizer.decode(build([row], tokenizer, **options).train[0].ids)


def test_one_start_token_where_tokenizer_and_template_both_add_it():
    assert seen("hi", CHAT) == "<start>[user]hi<end>[assistant]"
    assert seen("<start>hi", tiny.tokenizer("<start> $A")) == "<start>hi"


def test_an_end_token_closes_only_an_encoders_prompt():
    closing = tiny.tokenizer("$A <end>")
    assert (seen("hi", closing), seen("hi", closing, seq2seq=True)) == ("hi", "hi<end>")


def test_messages_and_a_system_prompt():
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    found = seen(messages, CHAT, system_prompt="s")
    assert found == "<start>[system]s<end>[user]a<end>[assistant]b"


def test_gsm8k_rows_keep_their_answer_for_the_rewards():
    (prompt,) = build([{"question": "two and two?", "answer": "#### 4"}]).train
    assert (prompt.text, prompt.columns["answer"]) == ("two and two?", "#### 4")


def test_columns_and_templates():
    assert seen({"article": "a {b}"}, columns={"prompt": "article"}) == "a {b}"
    assert seen({"article": "a {b}"}, prompt_template="{{sum}}: {article}") == "{sum}: a {b}"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("seed", range(10))
def test_truncation_cuts_the_users_text_and_never_the_templates(seed, side):
    rng = random.Random(seed)
    text = "".join(rng.choices(["the ", "film ", "é", "🙂", "x"], k=80))
    limit = rng.randint(40, 70)
    sets = build([{"a": text}], CHAT, limit, prompt_template="Q: {a}?", truncate=side)
    head, tail = "<start>[user]Q: ", "?<end>[assistant]"
    shown = CHAT.decode(sets.train[0].ids)
    kept = shown[len(head) : -len(tail)]
    assert shown == head + kept + tail and sets.shortened == 1
    assert limit - 5 <= len(sets.train[0].ids) <= limit
    assert text.endswith(kept) if side == "left" else text.startswith(kept)


def test_dropped_rows_are_counted():
    sets = build(["a", "x" * 50], limit=10, truncate="drop")
    assert ([prompt.text for prompt in sets.train], sets.dropped) == (["a"], 1)


def test_eval_fraction_splits_the_rows():
    sets = build(list("abcdefghij"), eval_fraction=0.3)
    assert len(sets.eval) == 3
    assert sorted(prompt.text for prompt in sets.train + sets.eval) == list("abcdefghij")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["a", {"text": "b"}], {}, r"row 2: no column 'prompt'.*it has text"),
        (["a", " "], {}, "row 2: 'prompt' should be text or messages"),
        (["\ud83d"], {}, "row 1: the prompt is not valid Unicode"),
        ([[{"role": "user", "content": "a"}]], {}, "row 1: messages need a chat template"),
        ([[{"from": "human"}]], {}, "row 1: a message should have"),
        (["a"], {"system_prompt": "s"}, "needs a chat template"),
        (["x" * 50], {"limit": 10, "truncate": "drop"}, "no prompt is left"),
        (["a"], {"limit": 3, "tokenizer": CHAT}, "the templates and the system prompt alone"),
    ],
)
def test_a_bad_row_is_named(rows, options, message):
    with pytest.raises(InputError, match=message):
        build(rows, **options)


@pytest.mark.parametrize(("size", "count"), [(12, 4), (12, 5), (12, 30)])
def test_the_stream_gives_each_prompt_once_a_pass_in_a_new_order(size, count):
    stream = [p for step in range(1, 13) for p in prompts_at(range(size), step, count, seed=1)]
    passes = [tuple(stream[at : at + size]) for at in range(0, len(stream), size)]
    assert all(sorted(one) == list(range(size)) for one in passes)
    assert len(set(passes)) == len(passes)
