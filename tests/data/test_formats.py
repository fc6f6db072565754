import random

import pytest

from ray_rlhf import DataSettings, InputError
from ray_rlhf.data.files import SourceRow
from ray_rlhf.data.formats import read_item
from tests import kit, tiny

ASKED = "<start>[user]q<end>[assistant]"


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


def transcript(messages):
    speakers = {"user": "Human", "assistant": "Assistant"}
    return "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in messages)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a"},
        {"prompt": "q", "response": "a"},
        {"prompt": kit.chat("q"), "completion": kit.chat("a", first="assistant")},
        {"messages": kit.chat("q", "a")},
        {"messages": kit.chat("q", [{"type": "text", "text": "a"}])},
        sharegpt(("human", "q"), ("gpt", "a")),
        sharegpt(("user", "q"), ("assistant", "a")),
        {"system_prompt": "", "question": "q", "response": "a"},
        {"instruction": "q", "input": "", "output": "a"},
        {"question": "q", "answer": "a"},
        {"prompt": "q", "response": "a", "reward": 1},
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"input": "q", "chosen": "a", "rejected": "b"},
        {"messages": kit.chat("q"), "chosen": "a", "rejected": "b"},
        {"chosen": kit.chat("q", "a"), "rejected": kit.chat("q", "b")},
        {"prompt": "q", "chosen": kit.chat("q", "a"), "rejected": kit.chat("q", "b")},
        {"chosen": transcript(kit.chat("q", "a")), "rejected": transcript(kit.chat("q", "b"))},
    ],
)
def test_every_format_serves_sft_and_online_methods_alike(build, supervised, row):
    assert supervised(row) == [f"{ASKED}«a<end>»"]
    assert tiny.chat_tokenizer().decode(build([row], "ppo").train[0].ids) == ASKED


@pytest.mark.parametrize(
    ("row", "options", "text"),
    [
        (
            sharegpt(("system", "s"), ("human", "q"), ("gpt", "a"), ("human", "r"), ("gpt", "b")),
            {"system_prompt": "unused"},
            "[system]s<end>[user]q<end>[assistant]«a<end>»[user]r<end>[assistant]«b<end>»",
        ),
        (
            sharegpt(("gpt", "hi"), ("human", "q"), ("gpt", "a"), ("human", "unanswered")),
            {},
            "[assistant]«hi<end>»[user]q<end>[assistant]«a<end>»",
        ),
        (
            {"prompt": kit.chat("q", "given", "r"), "completion": "a"},
            {},
            "[user]q<end>[assistant]given<end>[user]r<end>[assistant]«a<end>»",
        ),
        (
            {"system_prompt": "s", "question": "q", "response": "a"},
            {},
            "[system]s<end>[user]q<end>[assistant]«a<end>»",
        ),
        (
            {"messages": [t | {"weight": int(n == 3)} for n, t in enumerate(kit.chat(*"qarbsc"))]},
            {},
            "[user]q<end>[assistant]a<end>[user]r<end>[assistant]«b<end>»",
        ),
        (
            {"instruction": "q", "context": "i", "response": "a"},
            {},
            "[user]q\n\ni<end>[assistant]«a<end>»",
        ),
        (
            {"instruction": "q", "input": "i", "output": "a"},
            {},
            "[user]q\n\ni<end>[assistant]«a<end>»",
        ),
        (
            {"question": "q", "answer": "so\n#### 4"},
            {"prompt_template": "{question} Think.", "answer_phrase": "It is "},
            "[user]q Think.<end>[assistant]«so\nIt is 4<end>»",
        ),
        (
            {"article": "q", "summary": "a", "prompt": "unused"},
            {"columns": {"prompt": "article", "completion": "summary"}},
            "[user]q<end>[assistant]«a<end>»",
        ),
        (
            {"prompt": "unused", "completion": "unused", "messages": kit.chat("q", "a")},
            {"format": "messages"},
            "[user]q<end>[assistant]«a<end>»",
        ),
    ],
)
def test_roles_and_masks(supervised, row, options, text):
    assert supervised(row, **options) == [f"<start>{text}"]


def test_raw_text_is_cut_into_overlapping_chunks_of_which_the_last_ends(supervised):
    chunks = supervised({"text": "0123456789"}, chunk_chars=6, chunk_overlap=2, chunk_prefix="#")
    assert chunks == ["<start>#«012345»", "<start>#«456789<end>»"]


@pytest.mark.parametrize("seed", range(20))
def test_transcripts_part_at_the_last_shared_answer_and_can_be_rebuilt(seed):
    rng = random.Random(seed)

    def turns(count):
        return ["".join(rng.choices(["so", " ", "\n", "Human", ":"], k=4)) for _ in range(count)]

    shared = turns(rng.choice([1, 3, 7]))
    sides = {
        side: transcript(kit.chat(*shared, f"same start {side}", *turns(rng.choice([0, 0, 2, 4]))))
        for side in ("chosen", "rejected")
    }
    item = read_item(SourceRow("row", sides), DataSettings(), "pairs")
    assert item.prompt == kit.chat(*shared)
    assert [transcript(item.prompt + reply) for reply in item.replies] == list(sides.values())


def test_plain_pairs_share_their_first_whole_words(supervised):
    row = {"chosen": "the film was good", "rejected": "the film was gone"}
    found = supervised(row, "dpo", tiny.tokenizer())
    assert found == ["the film was« good<end>»", "the film was« gone<end>»"]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("问\uff1a海是什么颜色\uff1f答\uff1a", "蓝色。", "红色。"),
        ("Q: 海は何色ですか。", "青", "青です"),
        ("ทะเลเป็นอะไร", "สี", "สุ"),  # the same letter, with another vowel sign
        ("价格是", "125", "127"),
    ],
)
def test_a_pair_without_spaces_has_its_shared_start_as_the_prompt(
    supervised, prompt, chosen, rejected
):
    row = {"chosen": prompt + chosen, "rejected": prompt + rejected}
    found = supervised(row, "dpo", tiny.tokenizer())
    assert found == [f"{prompt}«{chosen}<end>»", f"{prompt}«{rejected}<end>»"]


@pytest.mark.parametrize("method", ["sft", "grpo"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "a", "images": ["a.png"]},
        {"prompt": "q", "completion": "a", "Image": {"bytes": b"PNG", "path": None}},
        {"messages": kit.chat([{"type": "image"}, {"type": "text", "text": "q"}], "a")},
        {"messages": kit.chat([{"type": "image_url", "image_url": {"url": "a.png"}}], "a")},
        {"messages": kit.chat([{"image": "a.png", "text": "q"}], "a")},
        {"messages": [{"role": "user", "content": "q", "images": ["a.png"]}]},
    ],
)
def test_an_image_that_cannot_be_read_is_never_left_out(build, method, row):
    with pytest.raises(InputError, match=r"row 1: .*image"):
        build([row], method)


def test_an_image_column_that_is_empty_or_renamed_is_no_image(build):
    parts = [{"type": "text", "text": "q", "image": None}]
    rows = [{"prompt": kit.chat(parts), "images": cell} for cell in (None, [], "", "[]")]
    assert len(build(rows, "grpo").train) == 4
    (prompt,) = build([{"prompt": "q", "image": "os:1"}], "grpo", columns={"file": "image"}).train
    assert prompt.columns["image"] == "os:1"


@pytest.mark.parametrize(
    ("cell", "number"),
    [("0,5", 0.5), (" -1e2", -100), ("\u22123", -3), ("1,250.5", 1250.5), ("1.250,5", 1250.5)],
)
def test_a_score_may_be_written_as_spreadsheets_do(build, cell, number):
    row = {"prompt": "q", "response": "a", "reward": cell}
    assert build([row], "ilql").train[0].reward == number


@pytest.mark.parametrize(
    ("method", "row", "message"),
    [
        ("sft", sharegpt(("human", "q"), ("bard", "a")), "the role 'bard' is unknown"),
        ("sft", {"a": "x", "b": "y"}, r"found are a, b, but those needed are prompt \+ completion"),
        ("dpo", {"prompt": "q", "completion": "a"}, r"needed are chosen \+ rejected"),
        ("sft", {"prompt": "q", "completion": None, "text": "t"}, r"completion \(null\)"),
        ("sft", {"prompt": "q", "completion": {"a": 1}}, "'completion' should be text"),
        ("sft", {"messages": kit.chat([{"text": 5}], "a")}, "a message should have text"),
        ("sft", {"messages": "hello"}, "'messages' should be a list of messages"),
        ("ilql", {"prompt": "q", "response": "a", "reward": "nan"}, "should be a finite number"),
        ("ilql", {"prompt": "q", "response": "a", "reward": "1,250"}, "thousands or decimals"),
        (
            "dpo",
            {"chosen": kit.chat("q", "a"), "rejected": kit.chat("other", "a")},
            "should be the same up to a turn of the assistant",
        ),
    ],
)
def test_a_bad_row_is_named(build, method, row, message):
    good = {"prompt": "q", "response": "a", "reward": 1, "chosen": "a", "rejected": "b"}
    with pytest.raises(InputError, match=f"data, row 2: .*{message}"):
        build([good, row], method)
