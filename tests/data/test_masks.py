"""Loss masks under templates that think, call tools and rewrite earlier turns."""

import copy
import random
import re

import pytest

from ray_rlhf import InputError
from ray_rlhf.text import masks
from tests import kit, tiny
from tests.data.templates import TEMPLATES, tokenizer

CALL = {"type": "function", "function": {"name": "tides", "arguments": '{"port": "Oban"}'}}
WRITTEN = '<call>{"name": "tides", "arguments": {"port": "Oban"}}</call>'
CALLING = {"role": "assistant", "tool_calls": [CALL]}
SYSTEM, RESULT = {"role": "system", "content": "Be brief"}, {"role": "tool", "content": "06:00"}
THOUGHT = "Look it up.\n</think>\n\nAt six."


@pytest.fixture
def shown(supervised):
    return lambda name, messages, **data: supervised(
        {"messages": messages}, "sft", tokenizer(name), **data
    )[0]


def in_loss(text):
    return re.findall("«(.*?)»", text, re.DOTALL)


@pytest.mark.parametrize("template", ["thinks", "strips"])
@pytest.mark.parametrize(
    "reply",
    [
        {"content": f"<think>\n{THOUGHT}"},
        {"content": "At six.", "reasoning_content": "Look it up."},
        {"content": "At six.", "thinking": "Look it up."},
    ],
)
def test_reasoning_follows_the_prompts_one_think_tag(shown, template, reply):
    text = shown(template, [*kit.chat("When?"), {"role": "assistant"} | reply])
    assert text.endswith(f"assistant\n<think>\n«{THOUGHT}<|im_end|>»\n")


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("thinks", "<think>\n«\n</think>\n\nAt six."),
        ("strips", "assistant\n«At six."),
        ("empty think", "<think>«</think>At six."),
    ],
)
def test_an_answer_without_reasoning_is_never_inside_an_open_tag(shown, template, ending):
    assert shown(template, kit.chat("When?", "At six.")).endswith(f"{ending}<|im_end|>»\n")


def test_a_template_with_its_own_think_block_does_not_double_it(shown):
    text = shown("thinking key", kit.chat("When?", f"<think>\n{THOUGHT}"))
    assert in_loss(text) == ["<think>Look it up.</think>At six.<|im_end|>"]


def test_reasoning_that_the_template_drops_is_counted(build):
    messages = kit.chat("a", f"<think>{THOUGHT}", "b", "c")
    (line,) = build([{"messages": messages}], "sft", tokenizer("thinks")).counts.lines()
    assert line.startswith(
        "1 shortened, as the chat template leaves out some of a turn's reasoning"
    )


@pytest.mark.parametrize("template", ["empty think", "no end", "moves system", "tagged", "thinks"])
def test_a_call_is_in_the_loss_and_its_result_is_not(shown, template):
    asked = [SYSTEM, *kit.chat("When?"), CALLING]
    assert WRITTEN in in_loss(shown(template, asked))[0]
    text = shown(template, [*asked, RESULT, *kit.chat("At six.", first="assistant")])
    call, answer = in_loss(text)
    assert WRITTEN in call and "At six." in answer and "06:00" not in call + answer
    assert "Be brief" in text


def test_a_template_that_wants_arguments_as_text_gets_them_so(shown):
    text = shown("text arguments", [*kit.chat("When?"), CALLING])
    assert in_loss(text) == ['tides{"port": "Oban"}<|im_end|>']


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        ("other last end", ["<|im_end|>", "<end>"]),
        ("no end", ["<|user|>", "<end>"]),
        ("tagged", ["<|im_end|>", "<|im_end|>"]),
        ("moves system", ["<end>", "<end>"]),
    ],
)
def test_each_turn_has_its_own_end_token(shown, template, ends):
    text = shown(template, [SYSTEM, *kit.chat("q", "One", "r", "Two")])
    assert in_loss(text) == [f"One{ends[0]}", f"Two{ends[1]}"]


@pytest.mark.parametrize("template", ["plain", "tagged"])
@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": False}, {"training": "false"}, {"loss_weight": 0.0}]
)
def test_a_flagged_turn_is_only_context(shown, template, flag):
    messages = kit.chat("q", "One", "r", "Two")
    messages[1] |= flag
    text = shown(template, messages)
    assert "One" in text and in_loss(text) == ["Two<|im_end|>"]


def test_an_overlong_row_loads_under_a_template_that_refuses_empty_turns(shown):
    text = shown("moves system", kit.chat("x" * 200 + "?", "Yes"), max_prompt_tokens=6)
    assert text == "[xxx?]«Yes<end>»"


def test_empty_generation_blocks_belong_to_no_turn(supervised):
    own = copy.deepcopy(tokenizer("tagged"))
    own.chat_template = own.chat_template.replace("say:", "{% generation %}{% endgeneration %}say:")
    (text,) = supervised({"messages": kit.chat("q", "One", "r", "Two")}, "sft", own)
    assert in_loss(text) == ["One<|im_end|>", "Two<|im_end|>"]


def test_a_row_whose_mask_fails_the_check_is_dropped_and_named(build):
    wrong = TEMPLATES["tagged"].replace(
        "say:\n{% generation %}{{ m.content }}", "{{ m.content }}{% generation %}"
    )
    with pytest.raises(InputError, match=r"1 dropped, as the loss mask misses.*row 1"):
        build(
            [{"messages": kit.chat("q", "A long answer")}],
            "sft",
            tiny.tokenizer(chat_template=wrong),
        )


@pytest.mark.parametrize("template", ["plain", "thinks", "other last end", "no end", "tagged"])
@pytest.mark.parametrize("seed", range(6))
def test_any_conversation_has_exactly_its_supervised_answers_in_the_loss(shown, template, seed):
    rng, words = random.Random(seed), ["a", "user", "assistant", "go on", "é🙂", "<b>", "1\n2"]
    messages = kit.chat(*(" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(12)))
    for turn in messages[1:-1:2]:
        turn["weight"] = int(rng.random() < 0.7)
    text = shown(template, messages)
    whole = tokenizer(template).apply_chat_template(messages, tokenize=False)
    assert re.sub("[«»]", "", text).startswith(whole)
    answers = [re.sub(r"\A\n</think>\n\n|<(end|\|\w+\|)>\Z", "", one) for one in in_loss(text)]
    assert answers == [turn["content"] for turn in messages[1::2] if turn.get("weight", 1)]


def test_a_long_conversation_is_rendered_only_a_few_times(shown, monkeypatch):
    own, renderings = tokenizer("thinks"), []
    render = own.apply_chat_template
    monkeypatch.setattr(
        own, "apply_chat_template", lambda *a, **k: renderings.append(1) or render(*a, **k)
    )
    text = shown("thinks", kit.chat(*(f"turn {n}" for n in range(200))), max_prompt_tokens=9999)
    assert len(in_loss(text)) == 100 and len(renderings) < 20


def test_a_repeated_turn_is_not_taken_for_the_one_that_the_system_prompt_moves_to(shown):
    text = shown("moves system", [SYSTEM, *kit.chat("More", "One", "More", "Two")])
    assert text == "[More]«One<end>»[Be brief: More]«Two<end>»"


def agents_turns(rng, exchanges):
    messages = [SYSTEM, *kit.chat("Go")]
    for _ in range(exchanges):
        thought = rng.choice([{}, {"reasoning_content": "Look it up."}])
        if rng.random() < 0.8:
            messages += [CALLING | thought | {"weight": int(rng.random() < 0.9)}, RESULT]
        else:
            messages += [{"role": "assistant", "content": "At six."} | thought, *kit.chat("More")]
    return [*messages, *kit.chat("Done", first="assistant")]


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"thinking key", "arguments", "dated"}))
def test_many_calls_get_the_same_mask_from_excerpts_at_a_linear_cost(shown, monkeypatch, name):
    own, rendered = tokenizer(name), []
    render = own.apply_chat_template

    def counted(turns, **options):
        rendered.append(len(turns))
        return render(turns, **options)

    messages = agents_turns(random.Random(name), 30)
    quick = shown(name, messages)
    with monkeypatch.context() as patch:
        patch.setattr(masks, "_MOST_RENDERINGS", 10**9)
        assert shown(name, messages) == quick
    monkeypatch.setattr(own, "apply_chat_template", counted)
    shown(name, messages := agents_turns(random.Random(name), 150), max_prompt_tokens=10**5)
    assert sum(rendered) < 40 * len(messages)
