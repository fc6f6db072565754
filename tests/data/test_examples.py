import random

import pytest

from ray_rlhf import Headers, InputError
from ray_rlhf.text.chat import header_template
from tests import kit, tiny

BASE, CHAT = tiny.tokenizer(), tiny.chat_tokenizer()
LINES = (
    "{% for m in messages %}<start>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{{ '<start>assistant\n' if add_generation_prompt }}"
)


def with_headers():
    tokenizer = tiny.tokenizer("<start> $A")
    tokenizer.chat_template = header_template(tokenizer, Headers())
    return tokenizer


@pytest.mark.parametrize("tokenizer", [CHAT, tiny.tokenizer(chat_template=LINES), with_headers()])
@pytest.mark.parametrize("seed", range(8))
def test_the_loss_falls_on_responses_and_their_end_tokens_only(build, tokenizer, seed):
    rng = random.Random(seed)
    words = ["the", "film", "é🙂", "assistant", "[user]", "a\nb", "###"]
    texts = [" ".join(rng.choices(words, k=rng.randint(1, 5))) for _ in range(rng.choice([2, 6]))]
    messages = kit.chat(*texts)
    (tokens,) = build([{"messages": messages}], "sft", tokenizer).train[0].sequences
    assert tokens.ids == tokenizer.apply_chat_template(messages).input_ids
    found = [tokenizer.decode(tokens.ids[start:end]) for start, end in tokens.spans]
    assert found == [f"{text}<end>" for text in texts[1::2]]


def test_headers_stand_in_for_a_template(supervised):
    (found,) = supervised(
        {"messages": kit.chat("q", "a")}, "sft", with_headers(), system_prompt="s"
    )
    assert found == "<start>### System:\ns\n\n### User:\nq\n\n### Response:\n«a<end>»"


def test_a_base_model_reads_the_prompt_as_the_sampler_gives_it(supervised):
    assert supervised({"prompt": "the fi", "completion": "lm"}, "sft", BASE) == ["the fi«lm<end>»"]
    assert supervised({"question": "q", "answer": "a"}, "sft", BASE) == ["q«\na<end>»"]


def test_a_seq2seq_model_ends_its_prompt_and_its_response(supervised):
    row, closing = {"prompt": "q", "completion": "a"}, tiny.tokenizer("$A <end>")
    assert supervised(row, "sft", closing, seq2seq=True) == ["q<end>«a<end>»"]


def test_a_tool_call_is_supervised_only_where_the_template_shows_it(build, supervised):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]}
    row = {"messages": [*kit.chat("q"), call]}
    shows = tiny.CHAT.replace(
        "{{ m.content }}",
        "{{ m.content }}{{ m.tool_calls | map(attribute='function.name') | join }}",
    )
    (found,) = supervised(row, "sft", tiny.tokenizer(chat_template=shows))
    assert found.endswith("[assistant]«f<end>»")
    with pytest.raises(InputError, match="1 dropped, as the chat template does not show tool"):
        build([row])


def test_a_long_prompt_gives_way_and_the_answer_stays(build):
    rows = [{"prompt": "x" * 200 + "12345", "completion": "ABC"}]
    for limits in ({"max_prompt_tokens": 5}, {"context": 9, "truncate": "left"}):
        sets = build(rows, "sft", BASE, **limits)
        assert kit.marked(BASE, sets.train[0].sequences[0]) == "12345«ABC<end>»"
        assert sets.describe()[1].startswith("1 shortened, as the ")


def test_a_response_that_is_cut_off_has_no_end_token(supervised):
    row = {"prompt": "q", "completion": "0123456789"}
    assert supervised(row, "sft", BASE, max_response_tokens=4) == ["q«0123»"]


def test_a_reward_model_reads_a_cut_response_through_its_templates_end(supervised):
    row = {"prompt": "q", "chosen": "0123456789", "rejected": "9"}
    chosen, _ = supervised(row, "reward_model", max_response_tokens=4)
    assert chosen == "<start>[user]q<end>[assistant]0123«<end>»"


@pytest.mark.parametrize("method", ["dpo", "reward_model"])
def test_pairs_with_no_signal_are_dropped_and_counted(build, method):
    late = {"prompt": "q", "chosen": "x" * 30 + "1", "rejected": "x" * 30 + "2"}
    rows = [late, late | {"chosen": late["rejected"]}, late | {"chosen": "1"}]
    sets = build(rows, method, max_response_tokens=10, max_dropped=1)
    assert len(sets.train) == 1
    assert sets.counts.dropped == {
        "chosen and rejected differ only past the limit on tokens": 1,
        "chosen and rejected are the same": 1,
    }
    with pytest.raises(InputError, match=r"no row is left to train on: 1 dropped.*row 1"):
        build([late], method, max_response_tokens=10)


@pytest.mark.parametrize("method", ["sft", "dpo", "reward_model"])
@pytest.mark.parametrize("seed", range(8))
def test_every_row_fits_the_context_or_is_counted(build, method, seed):
    rng = random.Random(seed)

    def text():
        return "".join(rng.choices(["the ", "é", "🙂", "x"], k=rng.choice([1, 10, 100])))

    rows = [{"prompt": text(), "chosen": f"A{text()}", "rejected": f"B{text()}"} for _ in range(9)]
    context, truncate = rng.randint(100, 200), rng.choice(["left", "right", "drop"])
    sets = build(rows, method, context=context, truncate=truncate, max_dropped=1)
    assert len(sets.train) + sets.counts.dropped.total() == len(rows)
    assert truncate == "drop" or not sets.counts.dropped
    for tokens in (one for example in sets.train for one in example.sequences):
        assert len(tokens.ids) <= context and tokens.scored
        assert CHAT.decode(tokens.ids).startswith("<start>[user]")
        assert "<end>[assistant]" in CHAT.decode(tokens.ids)
