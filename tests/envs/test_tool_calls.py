import json
import random

import pytest

from ray_rlhf.envs.codec import EpisodeCodec
from ray_rlhf.envs.tool_calls import Call, find_calls
from ray_rlhf.errors import InputError
from ray_rlhf.records import Response
from tests import kit, tiny

TYPES = {"zip": {"type": "string"}, "days": {"type": "integer"}}
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": {"properties": TYPES}}}]
ARGUMENTS = '{"zip": "75001", "days": 2}'
MARKUPS = [
    f'<tool_call>\n{{"name": "tides", "arguments": {ARGUMENTS}}}\n</tool_call>',
    f'<tool_call>{{"name": "tides", "arguments": {json.dumps(ARGUMENTS)}}}</tool_call>',
    "<tool_call>\n<function=tides>\n<parameter=zip>\n75001\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>tides\n<arg_key>zip</arg_key>\n<arg_value>75001</arg_value>\n"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call>",
    f'{{"name": "tides", "parameters": {ARGUMENTS}}}',
    f'[TOOL_CALLS] [{{"name": "tides", "arguments": {ARGUMENTS}}}]',
    f"[TOOL_CALLS]tides[ARGS]{ARGUMENTS}",
    f"to=functions.tides<|channel|>commentary json<|message|>{ARGUMENTS}",
]


def codec(template, **env):
    tokenizer = tiny.tokenizer(chat_template=template)
    return EpisodeCodec(kit.settings(env={"tools": "python"} | env), tokenizer, [tiny.END])


@pytest.mark.parametrize("text", MARKUPS)
def test_each_common_markup_gives_the_same_call(text):
    assert find_calls(text, TOOLS) == ("", [Call("tides", {"zip": "75001", "days": 2})])


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_call_is_a_call_a_fault_or_text_and_never_an_error(seed):
    rng = random.Random(seed)
    for _ in range(400):
        text = rng.choice(MARKUPS)
        at, end = sorted(rng.sample(range(len(text)), 2))
        text = (
            text[:at] + rng.choice(["", "[" * 2000, "null", '"', rng.choice(MARKUPS)]) + text[end:]
        )
        rest, calls = find_calls(text, TOOLS)
        assert all(isinstance(one.name, str) and isinstance(one.arguments, dict) for one in calls)
        assert calls or (rest == text and "<tool_call>" not in text)


def test_an_unknown_markup_is_refused_until_a_response_template_reads_it():
    template = tiny.CHAT.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls %}CALL({{ c.function | tojson }}){% endfor %}",
    )
    with pytest.raises(InputError, match=r"CALL\(.*set env.response_template"):
        codec(template).check(TOOLS)
    calls = {"open": "CALL(", "close": ")", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<end>", "content": "text"}}
    own = codec(template, response_template={"start_anchor": "[assistant]", "fields": fields})
    own.check(TOOLS)
    before = own.tokenizer.encode("[assistant]")
    broken = Response(own.tokenizer.encode("CALL({oops)<end>"), [], "CALL({oops)", True)
    assert "malformed" in own.parse(broken, before, TOOLS)[1][0].fault


def test_a_template_that_hides_results_is_refused():
    template = tiny.CHAT.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(InputError, match="leaves out messages of the role 'tool'"):
        codec(template).check(TOOLS)
