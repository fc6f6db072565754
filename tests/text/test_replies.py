"""The parser of replies reads back what each family of chat templates writes."""

import json
import random

import pytest

from ray_rlhf.core.records import Response
from ray_rlhf.text.replies import Call, Reply, parse_reply, split_reasoning

TYPES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "table": {"type": "object"},
    "nights": {"type": "integer", "nullable": True},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
PARAMETERS = {"properties": TYPES, "required": list(TYPES)}
TOOLS = [{"type": "function", "function": {"name": "tides", "parameters": PARAMETERS}}]
WORDS = ["sea", "é€😀", "7", "None", "true", "\n", " ", '"', "'", "\\", "{", "]", "a < b"]
MARKUP = [
    *("<think>", "</think>", "[THINK]", "[/THINK]", "<|message|>", "<|end|>", "<|call|>"),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "to=functions.other"),
    *("<function=other>", "</function>", "<parameter=text>", "</parameter>"),
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
]


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def hermes(arguments):
    return f"\n<tool_call>\n{dumps({'name': 'tides', 'arguments': arguments})}\n</tool_call>"


def qwen_xml(arguments, spell=dumps):
    parameters = "".join(
        f"<parameter={key}>\n{value if isinstance(value, str) else spell(value)}\n</parameter>\n"
        for key, value in arguments.items()
    )
    return f"\n<tool_call>\n<function=tides>\n{parameters}</function>\n</tool_call>"


def qwen_xml_with_reprs(arguments):
    return qwen_xml(arguments, repr)


def glm(arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key>\n"
        f"<arg_value>{value if isinstance(value, str) else dumps(value)}</arg_value>\n"
        for key, value in arguments.items()
    )
    return f"\n<tool_call>tides\n{pairs}</tool_call>"


def mistral(arguments):
    return f"[TOOL_CALLS]tides[CALL_ID]call00001[ARGS]{dumps(arguments)}"


def mistral_list(arguments):
    return f"[TOOL_CALLS] {dumps([{'name': 'tides', 'arguments': arguments, 'id': 'call00001'}])}"


def llama(arguments):
    return dumps({"name": "tides", "parameters": arguments})


def harmony(arguments):
    return f" to=functions.tides<|channel|>commentary json<|message|>{dumps(arguments)}<|call|>"


FORMS = [hermes, qwen_xml, qwen_xml_with_reprs, glm, mistral, mistral_list, llama, harmony]


def response(text, opened=False):
    return Response([], [], text, True, starts_in_reasoning=opened)


def random_arguments(rng, form):
    def text():
        # Two tags in a row may spell the boundary between arguments, which XML cannot escape.
        parts = rng.choices([*WORDS, *MARKUP, form({"text": "quoted", "count": 1})], k=4)
        return rng.choice(["", rng.choice(WORDS), ".".join(parts)])

    values = {
        "text": text(),
        "count": rng.randint(-9, 9),
        "ratio": rng.choice([0.5, -1e-9, 3]),
        "flag": rng.random() < 0.5,
        "items": [text(), None, True, [1.5]],
        "table": {text(): {"deep": False}},
        "nights": rng.choice([None, 3]),
        "note": rng.choice([None, "7", "true"]),
    }
    return {key: values[key] for key in rng.sample(list(values), rng.randint(0, len(values)))}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("form", FORMS)
def test_a_reply_is_read_back_whatever_its_arguments_hold(form, seed):
    rng = random.Random(seed)
    for _ in range(100):
        count = 1 if form is llama else rng.randint(1, 3)
        calls = [Call("tides", random_arguments(rng, form)) for _ in range(count)]
        written = [form(call.arguments) for call in calls]
        reasoning = rng.choice(["", "Which port?", f"I might write {hermes({})} next."])
        content = "" if form is llama else rng.choice(["", "Let me look.\nOne moment."])
        opened = form is not harmony and bool(reasoning) and rng.random() < 0.5
        if form is harmony:
            channels = {"analysis": reasoning, "commentary": content}
            said = [f"<|channel|>{k}<|message|>{v}<|end|>" for k, v in channels.items() if v]
            text = "<|start|>assistant".join(said + written)
        else:
            tags = rng.choice([("<think>\n", "\n</think>\n\n"), ("[THINK]", "[/THINK]")])
            thought = ("" if opened else tags[0]) + reasoning + tags[1] if reasoning else ""
            text = thought + content + "".join(written)
        found = parse_reply(response(text, opened), TOOLS)
        assert repr(found) == repr(Reply(reasoning, content, calls)), text  # True is not 1
        assert split_reasoning(response(text, opened))[0] == reasoning


@pytest.mark.parametrize("seed", range(5))
def test_a_damaged_reply_never_raises_and_can_be_logged(seed):
    rng = random.Random(seed)
    for _ in range(400):
        form = rng.choice(FORMS)
        text = form(random_arguments(rng, form))
        at, end = sorted(rng.sample(range(len(text)), 2))
        damage = ["", "[" * 2000, "9" * 5000, "NaN", r"\ud800", "{[]}", *WORDS, *MARKUP]
        text = text[:at] + rng.choice(damage) + text[rng.choice([at, end]) :]
        reply = parse_reply(response(text), rng.choice([TOOLS, []]))
        stored = json.dumps(reply.message, ensure_ascii=False, allow_nan=False).encode()
        assert json.loads(stored) == reply.message


@pytest.mark.parametrize(
    ("schema", "required", "text", "value"),
    [
        ({"type": "string"}, True, "None", "None"),
        ({"type": "string"}, False, "None", None),
        ({"type": "string", "nullable": True}, True, "null", None),
        ({"type": "string", "enum": ["None", "All"]}, False, "None", "None"),
        ({"type": "string"}, False, "75001", "75001"),
        ({"type": ["string", "array"]}, True, "['a']", ["a"]),
        ({"type": "integer"}, True, "seven", "seven"),
        ({"type": "array"}, True, "[f'{1}']", "[f'{1}']"),
        (None, False, "7", 7),
        ({"type": {}, "enum": 3, "anyOf": [None]}, False, '"7"', '"7"'),
    ],
)
def test_the_schema_says_what_an_xml_value_is(schema, required, text, value):
    parameters = {"properties": {"a": schema}, "required": ["a"] if required else None}
    tools = [{"function": {"name": "tides", "parameters": parameters}}]
    assert parse_reply(response(qwen_xml({"a": text})), tools).calls == [
        Call("tides", {"a": value})
    ]


@pytest.mark.parametrize(
    "broken",
    [
        '<tool_call>{"name": "tides", "arguments": {"text": "a}}</tool_call>',
        '<tool_call>{"name": "tides"}',
        "<tool_call><function=tides><parameter=text>a</function></tool_call>",
        "[TOOL_CALLS]tides[ARGS]{",
    ],
)
def test_a_malformed_call_stays_in_the_content_and_the_next_one_counts(broken):
    reply = parse_reply(response(broken + qwen_xml({"count": 1})), TOOLS)
    assert reply.content == broken and "malformed" in reply.calls[0].fault
    assert reply.calls[1:] == [Call("tides", {"count": 1})]


def test_only_so_many_malformed_calls_are_read():
    assert len(parse_reply(response("<tool_call>{" * 1000), TOOLS).calls) == 16


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (" plain ", "", " plain "),
        ("<think>cut off", "cut off", ""),
        ("a</think>b</think>c", "a</think>b", "c"),
        ("<think>a</think>Use <think> tags.", "a", "Use <think> tags."),
        ("<think>a</think>Use <|message|>, or not.", "a", "Use , or not."),
        ('{"name": "Ada", "born": 1815}', "", '{"name": "Ada", "born": 1815}'),
        (" to=self<|message|>a<|eom|><|start|>assistant to=user<|message|>b", "a", "b"),
    ],
)
def test_a_reply_without_calls(text, reasoning, answer):
    assert split_reasoning(response(text)) == (reasoning, answer)
    assert parse_reply(response(text), TOOLS) == Reply(reasoning, answer, [])
