import pytest

from ray_rlhf.core.errors import InputError
from ray_rlhf.core.records import Response
from ray_rlhf.text.replies import Call
from tests import kit, tiny

TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": {}}}]


def codec(template, **env):
    tokenizer = tiny.tokenizer(chat_template=template)
    return kit.episode_codec(kit.settings(env={"tools": "python"} | env), tokenizer, [tiny.END])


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


def test_the_tokenizers_response_template_serves_only_a_markup_that_we_cannot_read():
    written = (
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    )
    own = codec(tiny.CHAT.replace("{{ m.content }}", "{{ m.content }}" + written))
    calls = {"open": "<tool_call>", "close": "</tool_call>", "repeats": True, "content": "json"}
    own.tokenizer.response_template = {
        "start_anchor": "[assistant]",
        "fields": {"tool_calls": calls},
    }
    text = '<tool_call>{"name": "tides", "arguments": {"port": "</tool_call>"}}</tool_call>'
    turn = Response(own.tokenizer.encode(text), [], text, True)
    assert own.parse(turn, [], TOOLS)[1] == [Call("tides", {"port": "</tool_call>"})]


def test_a_template_that_hides_results_is_refused():
    template = tiny.CHAT.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(InputError, match="leaves out messages of the role 'tool'"):
        codec(template).check(TOOLS)
