"""A row is trained whole, or left out and counted, and a run that leaves out many is refused."""

import random

import pytest

from ray_rlhf import InputError
from tests import kit, tiny

BASE, CHAT = tiny.tokenizer(), tiny.chat_tokenizer()
AUTO = ["rollout.max_new_tokens=auto"]
SHORT = {"prompt": "q", "chosen": "a", "rejected": "b"}
LONG = SHORT | {"prompt": "x" * 300}


def numbered(row, count):
    return [row | {"prompt": f"{row['prompt']}{number}"} for number in range(count)]


@pytest.mark.parametrize("context", [8192, None])
def test_a_long_reasoning_row_keeps_its_answer_and_its_end_token(supervised, context):
    response = f"<think>{'x' * 3000}</think>42"
    (found,) = supervised({"prompt": "q", "completion": response}, context=context)
    assert found == f"<start>[user]q<end>[assistant]«{response}<end>»"


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model", "grpo"])
@pytest.mark.parametrize(
    "prompt",
    [kit.chat(f"Who? {'x' * 2000}"), kit.chat(*(f"{turn}{'x' * 200}" for turn in range(19)))],
    ids=["a question before a passage", "ten turns"],
)
def test_a_long_prompt_is_kept_whole(build, method, prompt):
    sets = build([SHORT | {"prompt": prompt}], method, context=8192)
    ids = sets.train[0].ids if method == "grpo" else sets.train[0].sequences[0].ids
    assert CHAT.decode(ids).startswith(CHAT.apply_chat_template(prompt, tokenize=False))
    assert not sets.counts.lines()


@pytest.mark.parametrize("method", ["sft", "dpo", "kto", "reward_model", "grpo"])
def test_a_run_may_leave_out_only_a_small_share(build, method):
    def built(short, long, **data):
        return build(numbered(SHORT, short) + numbered(LONG, long), method, context=100, **data)

    sets = built(19, 1)
    assert len(sets.train) == 19 * sets.counts.dropped.total() and not sets.counts.shortened
    for short, long in (18, 1), (1, 99):
        with pytest.raises(InputError, match=r"context.*data\.truncate.*raise data\.max_dropped"):
            built(short, long)
    assert built(1, 99, max_dropped=0.99).counts.dropped
    assert not built(1, 99, truncate="right").counts.dropped


def test_all_causes_count_together(build):
    rows = [*numbered(SHORT, 28), SHORT | {"rejected": "a"}]
    assert len(build(rows, "dpo", context=100).train) == 28
    with pytest.raises(InputError, match=r"2 of the 30 rows.*are the same.*over 100 tokens"):
        build([*rows, LONG], "dpo", context=100)


@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize("named", [False, True])
def test_each_held_out_set_is_checked_by_itself(build, tmp_path, method, named):
    path = tmp_path / "held.jsonl"
    kit.write_lines(path, [SHORT | {"prompt": "held"}, LONG])
    data = {"eval_sets": {"hard": str(path)}} if named else {"eval": str(path)}
    with pytest.raises(InputError, match="1 of the 2 rows to evaluate on"):
        build(numbered(SHORT, 100), method, context=100, **data)
    sets = build(numbered(SHORT, 100), method, context=100, max_dropped=0.5, **data)
    assert len(sets.held_out) == sets.counts.dropped.total() == 1


def test_an_online_run_keeps_a_held_out_prompt_whose_solution_is_too_long(build, tmp_path):
    kit.write_lines(tmp_path / "held.jsonl", [{"prompt": "held", "completion": "x" * 300}])
    sets = build([SHORT], "grpo", context=100, eval=str(tmp_path / "held.jsonl"))
    assert len(sets.held_out.prompts) == 1 and not sets.counts.lines()


def test_a_limit_on_new_tokens_cuts_no_prompt(build):
    rows, more = ["x" * 60, "y"], ["rollout.max_new_tokens=50"]
    with pytest.raises(InputError, match=r"over 50 tokens.*lower rollout\.max_new_tokens"):
        build(rows, "ppo", BASE, context=100, more=more)
    assert len(build(rows, "ppo", BASE, context=100, seq2seq=True, more=more).train[0].ids) == 60
    assert len(build(rows, "ppo", BASE, context=100, more=AUTO).train[0].ids) == 60


@pytest.mark.parametrize(("context", "kept"), [(1024, 768), (100, 50)])
def test_a_prompt_that_the_user_has_cut_leaves_room_for_an_answer(build, context, kept):
    sets = build(["x" * 2000], "ppo", BASE, context=context, more=AUTO, truncate="left")
    assert len(sets.train[0].ids) == kept


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"reasoning_content": "Look it up."}, "the last turn's reasoning"),
        ({"tools": [{"type": "function", "function": {"name": "tides"}}]}, "the row's tools"),
    ],
)
def test_a_row_of_which_the_template_hides_a_part_is_not_trained_unasked(build, extra, cause):
    question, answer = kit.chat("When?", "At six.")
    row = {"messages": [question, answer | extra]}
    if "tools" in extra:
        row = {"messages": [question, answer]} | extra
    with pytest.raises(InputError, match=rf"leaves out {cause}.*model\.chat_template"):
        build([row])
    assert build([row], truncate="left").counts.shortened.total() == 1


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model"])
@pytest.mark.parametrize("seq2seq", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_exactly_the_rows_that_fit_are_kept_and_each_is_whole(build, method, seq2seq, seed):
    rng, seq2seq = random.Random(seed), seq2seq and method != "reward_model"
    context = rng.randint(60, 120)
    rows = [
        {name: name[0] + "x" * rng.randint(0, 110) for name in ("prompt", "chosen", "rejected")}
        for _ in range(20)
    ]

    def length(tokens):
        prompt = tokens.spans[0][0]
        return max(prompt, len(tokens.ids) - prompt) if seq2seq else len(tokens.ids)

    whole = [row.sequences for row in build([SHORT, *rows], method, BASE, seq2seq).train]
    sets = build([SHORT, *rows], method, BASE, seq2seq, context, max_dropped=1)
    fitting = [sides for sides in whole if max(map(length, sides)) <= context]
    assert [row.sequences for row in sets.train] == fitting
    assert sets.counts.dropped.total() == len(whole) - len(fitting)
