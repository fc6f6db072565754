"""Text that is templated already, or that has its own BOS or end token."""

import random

import pytest

from ray_rlhf import InputError
from ray_rlhf.data.plain_text import is_conversation
from tests import kit, tiny
from tests.data.templates import tokenizer

CHAT, PLAIN = tiny.chat_tokenizer(), tokenizer("plain")
# As SmolLM2's: the BOS token opens every turn, and another token ends a document.
BOS_OPENS_TURNS = tiny.tokenizer(
    chat_template=tiny.CHAT_ML, bos_token="<|im_start|>", eos_token="<|im_end|>"
)
BOS_OPENS_TURNS.add_tokens(["<|endoftext|>"], special_tokens=True)
ASKED = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
REASONED = "<think>\nAdd.\n</think>\n\n4"


def rendered(own, messages, prompt=False):
    return own.apply_chat_template(messages, tokenize=False, add_generation_prompt=prompt)


@pytest.mark.parametrize("own", [CHAT, PLAIN, BOS_OPENS_TURNS, tokenizer("other last end")])
@pytest.mark.parametrize("seed", range(4))
def test_templated_rows_give_the_tokens_of_their_messages(build, own, seed):
    rng, words = random.Random(seed), ["the", "film", "é🙂", "user", "a\nb", "海"]
    said = [" ".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(rng.choice([1, 3]))]
    asked = [{"role": "system", "content": "Be brief"}][: seed % 2] + kit.chat(*said)
    answers = {"chosen": "Cod is one.", "rejected": "Cod is none."}
    prompt = rendered(own, asked, prompt=True)
    whole = {
        side: rendered(own, asked + kit.chat(text, first="assistant"))
        for side, text in answers.items()
    }
    bare = rendered(own, asked).replace("<end>", "<|im_end|>" if "<|" in prompt else "<end>")
    rows = [
        {"prompt": prompt} | {side: text.removeprefix(prompt) for side, text in whole.items()},
        {"prompt": bare} | {side: text.removeprefix(bare) for side, text in whole.items()},
        {"prompt": prompt.removeprefix("<start>").strip()} | answers,
        {"instruction": prompt} | answers,
        {"prompt": prompt} | whole,
        whole,
    ]
    for method in ("sft", "dpo", "reward_model", "grpo"):
        data = build([{"prompt": asked} | answers, *rows], method, own).train
        expected, *found = [row.ids if method == "grpo" else row.sequences for row in data]
        assert found == [expected] * len(rows), method


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<start>q", "completion": "a<end>"},
        {"question": "q<end>", "answer": "<start>a<end>\n"},
        {"instruction": "q", "output": "a<end><end>"},
        {"messages": kit.chat("<start><start>q", "a<end> ")},
        {"prompt": "q", "chosen": "a<end>", "rejected": "b<end>"},
    ],
)
def test_bos_and_end_tokens_are_written_once_in_any_column(supervised, row):
    assert supervised(row) == ["<start>[user]q<end>[assistant]«a<end>»"]


def test_an_earlier_turn_ends_once_and_another_end_token_gives_way_to_the_templates(supervised):
    row = {"messages": kit.chat("q", "a<|im_end|>", "q", "b<|endoftext|>")}
    found = supervised(row, "sft", BOS_OPENS_TURNS)
    assert found == [f"{ASKED}«a<|im_end|>»\n{ASKED}«b<|im_end|>»\n"]


@pytest.mark.parametrize("adds", ["<start> $A", "<start> $A <end>"])
@pytest.mark.parametrize("end", ["<end>", "<end>\n", "<end><end>"])
def test_a_base_model_gets_each_token_once(supervised, adds, end):
    own = tiny.tokenizer(adds)
    assert supervised({"text": f"<start>a{end}"}, "sft", own) == ["<start>«a<end>»"]
    row = {"prompt": "<start>q ", "completion": f"<start>a{end}"}
    assert supervised(row, "sft", own) == ["<start>q «a<end>»"]
    pair = {"prompt": "<start>q", "chosen": f" a{end}", "rejected": " b"}
    clean = pair | {"prompt": "q", "chosen": " a"}
    assert supervised(pair, "reward_model", own) == supervised(clean, "reward_model", own)


def test_a_seq2seq_model_gets_each_end_token_once(supervised):
    row, closing = {"prompt": "q<end>", "completion": "a<end>"}, tiny.tokenizer("$A <end>")
    assert supervised(row, "sft", closing, seq2seq=True) == ["q<end>«a<end>»"]


@pytest.mark.parametrize("own", [PLAIN, BOS_OPENS_TURNS])
def test_a_templated_text_is_one_sequence_with_one_end(supervised, own):
    text = rendered(own, kit.chat("q" * 30, "a" * 30))
    (found,) = supervised({"text": text}, "sft", own, chunk_chars=20)
    assert found == f"<|im_start|>«{text.removeprefix('<|im_start|>').rstrip()}»"


def test_many_conversations_in_one_text_are_refused_with_the_way_out(build):
    with pytest.raises(InputError, match="give each conversation its own row"):
        build([{"text": f"{ASKED}a<|im_end|>\n" * 50}], "sft", PLAIN, context=99, chunk_chars=50)


@pytest.mark.parametrize("size", range(11, 34, 2))
def test_no_chunk_ends_inside_a_special_token(supervised, size):
    text = "abcdefg<|im_start|>hijklmnopqrs<|endoftext|>"
    chunks = supervised({"text": f"{text}\n"}, "sft", BOS_OPENS_TURNS, chunk_chars=size)
    assert all(chunk.count("<|") == chunk.count("|>") for chunk in chunks)
    assert "".join(chunk.partition("«")[2].removesuffix("»") for chunk in chunks) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<s>[INST] q [/INST] a</s>", True),
        ("<bos><start_of_turn>user\nq<end_of_turn>\n<start_of_turn>model\na", True),
        ("Below is a task.\n\n### Instruction:\nq\n\n### Response:\na", True),
        ("### Human: q### Assistant: a", True),
        ("<s>A long story.</s>", False),
        ("<table><td>user</td><td>model</td><td>assistant</td></table>", False),
        ("<html>" + "<p>Text</p>" * 30 + "User: me, and a commit by helper[bot]", False),
        ("How templates work. " * 20 + ASKED, False),
    ],
)
def test_a_conversation_is_told_from_a_document(text, expected):
    assert is_conversation(text) == expected


def test_a_space_may_follow_a_templated_prompts_bos_token(supervised):
    own = tiny.tokenizer(chat_template=tiny.CHAT.replace("bos_token }}", "bos_token }} "))
    row = {"prompt": "<start> [user]q<end>[assistant]", "completion": "a"}
    assert supervised(row, "sft", own) == ["<start> [user]q<end>[assistant]«a<end>»"]


def test_a_prompt_that_only_quotes_markup_is_templated(supervised):
    (found,) = supervised({"prompt": f"Explain {ASKED}.", "completion": "a"}, "sft", PLAIN)
    assert found.startswith(f"<|im_start|>user\nExplain {ASKED}.<|im_end|>")


def test_a_limit_cuts_only_the_question_of_a_templated_prompt(build):
    long = ASKED.replace("q", "x" * 99 + "q")
    limit = len(PLAIN.encode(ASKED))
    (prompt,) = build([long], "grpo", PLAIN, max_prompt_tokens=limit, truncate="left").train
    assert PLAIN.decode(prompt.ids) == ASKED


def test_what_a_templated_prompt_cannot_show_is_counted_or_refused(build):
    data = build([{"system": "Be brief", "prompt": ASKED, "completion": "a"}], "sft", PLAIN)
    assert "without the row's system prompt" in data.counts.lines()[0]
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}
    with pytest.raises(InputError, match="row 1: the prompt is templated already"):
        build([{"prompt": ASKED, "completion": [call]}], "sft", PLAIN)


@pytest.mark.parametrize("method", ["dpo", "kto"])
@pytest.mark.parametrize("template", ["strips", "thinks", "templated"])
def test_a_pair_of_which_one_side_reasons_has_the_samplers_prompt(supervised, method, template):
    prompt = f"{ASKED}<think>\n"
    row = {"prompt": prompt if template == "templated" else "q"}
    own = tokenizer(template.replace("templated", "strips"))
    chosen, rejected = supervised(row | {"chosen": REASONED, "rejected": "5"}, method, own)
    assert chosen.startswith(f"{prompt}«") and rejected.startswith(f"{prompt}«")
    assert chosen.count("think>") == rejected.count("think>") == 2
    assert "Add." in chosen and rejected.endswith("5<|im_end|>»\n")


def test_a_pair_has_one_prompt_where_the_sampler_is_given_a_closed_tag(supervised):
    template = tiny.CHAT_ML.replace("assistant\n'", "assistant\n<think></think>'").replace(
        "{{ m.content }}",
        "{{ '<think></think>' if m.role == 'assistant' and 'think' not in m.content }}"
        "{{ m.content }}",
    )
    own = tiny.tokenizer(chat_template=template)
    own.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    assert supervised({"prompt": "q", "chosen": REASONED, "rejected": "5"}, "dpo", own) == [
        f"{ASKED}«{REASONED}<|im_end|>»\n",
        f"{ASKED}«<think></think>5<|im_end|>»\n",
    ]
