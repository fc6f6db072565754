"""Rewards written for other trainers, and what a reward can learn of a response's structure."""

import json
import re
import time
from dataclasses import replace

import math_verify
import pytest

from ray_rlhf import FunctionReward, InputError, RewardError
from ray_rlhf.rewards.scorer import Scorer, check_rewards
from tests import kit, tiny

HARMONY = (
    "<|channel|>analysis<|message|>Maybe 3<|end|><|start|>assistant<|channel|>final<|message|>4"
)


def scores(function, samples, **settings):
    config = kit.settings(rewards=[FunctionReward.of(function, id="own", **settings)])
    check_rewards(config, samples[0].prompt.columns)
    return Scorer(config).score(samples, 1, False)


def test_verls_function_gets_one_sample_at_a_time_and_may_log_figures():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {"score": solution_str == ground_truth, "length": len(data_source), "pred": "text"}

    found = scores(compute_score, [kit.sample(text=t, answer="4", data_source="gsm") for t in "45"])
    assert (found.total, found.measures) == ([1, 0], {"own/length": [3, 3]})
    with pytest.raises(InputError, match="ground_truth"):
        scores(compute_score, [kit.sample()])


def test_verls_batch_function():
    def compute_score(data_sources, solution_strs, ground_truths, extra_infos):
        return [one == gold for one, gold in zip(solution_strs, ground_truths, strict=True)]

    assert scores(compute_score, [kit.sample(text=t, ground_truth="5") for t in "45"]).total == [
        0,
        1,
    ]


def test_a_factory_as_in_trl_is_called_once_with_its_args():
    def get_punishment(most, slope=1):
        return lambda completion_ids: [slope * (most - len(ids)) for ids in completion_ids]

    assert scores(get_punishment, [kit.sample(ids=[1, 2, 3])], args={"most": 2}).total == [-1]


@pytest.mark.parametrize(
    ("result", "tokens"), [([[], []], 8), ([[2.0, -1.0]] * 2, 8), ([[0.3, 0.7]] * 2, 3)]
)
def test_other_lists_are_refused(result, tokens):
    samples = [kit.sample(ids=range(tokens), text="some")] * 2
    with pytest.raises(RewardError, match="returned"):
        scores(lambda: result, samples)


def test_trlxs_list_for_each_token_is_summed():
    assert scores(lambda samples: [[0.5, 1.0], [2.0]], [kit.sample()] * 2).total == [1.5, 2]


@pytest.mark.parametrize("stall", [lambda: time.sleep(60), lambda: re.match("(a+)+b", "a" * 60)])
def test_the_deadline_survives_math_verifys_alarm(stall):
    def reward(responses):
        math_verify.parse("1")
        stall()

    with pytest.raises(RewardError, match="no answer within its `timeout`"):
        scores(reward, [kit.sample()], timeout=0.5)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (HARMONY, {"content": "4", "reasoning_content": "Maybe 3"}),
        ("<think>\nMaybe 3\n</think>\n\n4", {"content": "4", "reasoning_content": "Maybe 3"}),
        (
            '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>',
            {
                "content": "",
                "tool_calls": [
                    {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
                ],
            },
        ),
        ("<tool_call>{oops</tool_call>", {"content": "<tool_call>{oops</tool_call>"}),
    ],
)
def test_a_reward_can_ask_for_the_raw_text_and_the_parsed_message(raw, message):
    sample = kit.sample(text=re.sub(r"<\|\w+\|>", "", raw))
    sample = replace(sample, response=replace(sample.response, with_specials=raw))

    def reward(raw_responses, response_messages):
        return [(raw_responses, response_messages) == ([raw], [{"role": "assistant"} | message])]

    assert scores(reward, [sample]).total == [1]


@pytest.mark.parametrize("as_cell", [list, json.dumps])
@pytest.mark.parametrize("markup", ["xml", "the tokenizer's own"])
def test_a_rewards_calls_are_read_with_the_rows_tools(tmp_path, markup, as_cell):
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT)
    text = (
        "<tool_call><function=f><parameter=zip>75001</parameter><parameter=days>2</parameter>"
        "</function></tool_call>"
    )
    if markup != "xml":
        text = 'CALL({"name": "f", "arguments": {"zip": "75001", "days": 2}})'
        calls = {"open": "CALL(", "close": ")", "repeats": True, "content": "json"}
        tokenizer.response_template = {"start_anchor": "[user]", "fields": {"tool_calls": calls}}
    tokenizer.save_pretrained(tmp_path)
    types = {"zip": {"type": "string"}, "days": {"type": "integer"}}
    tools = as_cell([{"name": "f", "parameters": {"properties": types}}])
    sample = kit.sample(ids=tokenizer.encode(text), text=text, tools=tools)

    def reward(response_messages):
        call = response_messages[0]["tool_calls"][0]["function"]
        return [call == {"name": "f", "arguments": {"zip": "75001", "days": 2}}]

    config = kit.settings(str(tmp_path), rewards=[FunctionReward.of(reward, id="own")])
    assert Scorer(config).score([sample], 1, False).total == [1]


def test_the_sampler_gives_special_tokens_and_notices_an_open_think_tag(tmp_path):
    def pads(model):
        model.lm_head.bias[tiny.START] += 100

    sampler, encode = (
        kit.sampler(kit.settings(tiny.language_model(tmp_path, "gptj", pads))),
        tiny.tokenizer().encode,
    )
    opened, plain = (one.response for one in kit.draw(sampler, prompts=[encode("a<think>\n"), [5]]))
    assert (opened.starts_in_reasoning, plain.starts_in_reasoning) == (True, False)
    assert (plain.text, plain.raw_text) == ("", "<start>" * 8)
