"""Requests and replies of the three APIs. The `openai` package's types are the reference."""

import copy
import inspect
import math
import random
import re
from contextlib import closing

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from ray_rlhf.serving.apis import history
from ray_rlhf.serving.calls import Delta, ModelCall, TokenLogprob
from tests.serving.scripted import ASKED, REQUESTS, Scripted, reply

CHAT, TEXT, RESPONSES = REQUESTS
EVENT = TypeAdapter(ResponseStreamEvent)
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION | {"strict": True}}],
    RESPONSES: [{"type": "function", "strict": True} | FUNCTION],
}
TOKENS = [
    TokenLogprob("Hé".encode(), -0.5, (("Hé".encode(), -0.5), (b"No", -math.inf))),
    TokenLogprob(b"llo", -1.5, ((b"y", -0.25),)),
]
CALLS = [("add", {"a": 1}), ("add", {"a": 1})]


@pytest.fixture(scope="module")
def shared():
    with closing(Scripted()) as server:
        yield server


@pytest.fixture
def server(shared):
    shared.script = lambda call: [reply()]
    shared.calls.clear()
    return shared


def call_for(server, path, body):
    status, answer = server.post(path, body)
    assert status == 200, answer
    return server.calls[-1]


def test_each_api_gives_the_same_call(server):
    common = {"temperature": 1, "top_p": 0.5, "top_k": 7, "seed": 3, "stop": "END"}
    common |= {"top_logprobs": 2, "chat_template_kwargs": {"enable_thinking": True}}
    call = {"name": "add", "arguments": '{"a": 1}'}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": text} for text in "Hi"]},
        {"role": "assistant", "reasoning": "Hm", "tool_calls": [{"id": "c", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": "2"},
    ]
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c"} | call,
        {"type": "function_call_output", "call_id": "c", "output": "2"},
    ]
    written = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    expected = ModelCall(
        "org/run",
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {
                "role": "assistant",
                "content": "",
                "reasoning_content": "Hm",
                "tool_calls": [written],
            },
            {"role": "tool", "name": "add", "tool_call_id": "c", "content": "2"},
        ],
        {"enable_thinking": True, "tools": [{"type": "function", "function": FUNCTION}]},
        *(9, 1.0, 0.5, 7, ("END",), (3, 0), 2),
    )
    chat = {"messages": messages, "max_completion_tokens": 9, "logprobs": True}
    responses = {"input": items, "instructions": "Be brief.", "max_output_tokens": 9}
    for path, body in ((CHAT, chat), (RESPONSES, responses)):
        assert call_for(server, path, common | body | {"tools": TOOLS[path]}) == expected


@pytest.mark.parametrize(
    ("path", "body", "changed"),
    [
        (CHAT, {"frequency_penalty": 0.0, "logit_bias": {}, "audio": None, "new": None}, {}),
        (CHAT, {"response_format": {"type": "text"}, "tool_choice": "auto", "tools": []}, {}),
        (CHAT, {"user": "u", "metadata": {"a": "b"}, "store": True, "prompt_cache_key": "k"}, {}),
        (CHAT, {"tools": TOOLS[CHAT], "tool_choice": "none", "logprobs": False}, {}),
        (CHAT, {"top_k": -1, "seed": -1}, {"top_k": 0, "seed": (2**64 - 1, 0)}),
        (CHAT, {"top_p": 0, "max_tokens": 4}, {"top_p": 1, "top_k": 1, "max_tokens": 4}),
        (RESPONSES, {"include": [], "text": {"format": {"type": "text"}}, "reasoning": {}}, {}),
        (RESPONSES, {"truncation": "disabled", "background": False, "store": False}, {}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, {"logprobs": 0}),
        # The defaults of the Agents SDK, for an agent that names no model.
        (
            CHAT,
            {"reasoning_effort": "none", "verbosity": "low"},
            {"arguments": {"enable_thinking": False}},
        ),
        (
            RESPONSES,
            {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}},
            {"arguments": {"enable_thinking": False}},
        ),
    ],
)
def test_what_a_parameter_changes(server, path, body, changed):
    assert call_for(server, path, body) == ModelCall("org/run", ASKED, **changed)


def said(**fields):
    return {"messages": [{"role": "assistant"} | fields]}


def called(arguments):
    return said(tool_calls=[{"id": "c", "function": {"name": "add", "arguments": arguments}}])


REFUSED = {
    CHAT: [
        *({name: 1} for name in ("frequency_penalty", "presence_penalty", "invented", "model")),
        *({"temperature": value} for value in (-1, 2.5, "1", True, 10**400)),
        *({"stop": value} for value in ("", [1], ["a"] * 17, "a" * 1001)),
        *({"n": value} for value in (0, 129, 1.5, 2**31 - 1)),
        {"model": None},
        {"messages": []},
        {"max_tokens": 0},
        {"top_logprobs": 2},
        {"logit_bias": {"1": 5}},
        {"response_format": {"type": "json_object"}},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        {"reasoning_effort": "high"},
        {"verbosity": "high"},
        {"functions": [FUNCTION]},
        ({"stream_options": {"invented": True}}, "stream_options.invented"),
        ({"tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        (said(role="robot"), "messages[0].role"),
        (said(audio={"id": "a"}), "messages[0].audio"),
        (said(role="user", content=[{"type": "input_audio"}]), "messages[0].content[0].type"),
        (said(role="tool", tool_call_id="c", content="2"), "messages[0].tool_call_id"),
        *(
            (called(text), "messages[0].tool_calls[0].function.arguments")
            for text in ("{", "[]", '{"a": "\\ud800"}', "[" * 5000)
        ),
    ],
    TEXT: [
        *({"prompt": value} for value in (None, ["a", 1], [[1.5]], [True], ["a"] * 129)),
        {"echo": True},
        {"best_of": 2},
        {"suffix": "x"},
        {"logprobs": 21},
        {"tools": TOOLS[CHAT]},
    ],
    RESPONSES: [
        {"input": []},
        {"n": 2},
        {"background": True},
        {"truncation": "auto"},
        {"conversation": "conv_1"},
        {"include": ["file_search_call.results"]},
        {"previous_response_id": "resp_1"},
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"reasoning": {"summary": "auto"}}, "reasoning.summary"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
    ],
}


@pytest.mark.parametrize("path", REQUESTS)
def test_what_cannot_be_honoured_is_refused_by_name(server, path):
    for case in REFUSED[path]:
        body, param = case if isinstance(case, tuple) else (case, *case)
        assert server.refusal(path, body)[::2] == (400, param)
    assert not server.calls


def test_template_variables_cannot_set_an_option_of_rendering(server):
    import transformers as hf
    from transformers.utils.chat_template_utils import render_jinja_template

    from ray_rlhf.text import chat, template

    functions = (
        template.ChatTemplate.render,
        template.ChatTemplate.render_with_tags,
        chat.render_with_tags,
        hf.PreTrainedTokenizerBase.apply_chat_template,
        render_jinja_template,
    )
    for function in functions:
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.kind is not parameter.VAR_KEYWORD:
                refusal = server.refusal(CHAT, {"chat_template_kwargs": {name: "x"}})
                assert refusal[::2] == (400, f"chat_template_kwargs.{name}")


def test_no_value_in_any_place_fails_the_server(server):
    values = [None, True, -1, 2**70, 0.5, "", "x", [], [[]], [None], [{}], {}, {"type": []}]
    result = {"type": "function_call_output", "call_id": "c", "output": [{"type": "text"}]}
    result["output"][0]["text"] = "2"
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}
    common = {"stop": ["a"], "seed": 1, "stream": True, "stream_options": {"include_usage": True}}
    bodies = {
        CHAT: called("{}") | {"tools": TOOLS[CHAT], "n": 1, "chat_template_kwargs": {"a": 1}},
        TEXT: {"prompt": [[1], [2]], "logprobs": 1, "top_p": 1, "best_of": 1},
        RESPONSES: {"input": [*ASKED, call, result], "tools": TOOLS[RESPONSES], "include": []},
    }
    rng, statuses = random.Random(0), set()
    for _ in range(400):
        path = rng.choice(list(bodies))
        node = body = copy.deepcopy(common | bodies[path])
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list) and rng.random() < 0.8):
                break
            node = node[key]
        node[key] = rng.choice(values)
        statuses.add(server.post(path, body)[0])
    assert statuses == {200, 400}


def test_prompts_and_n_fan_out_in_order(server):
    server.script = lambda call: [reply(f"{call.prompt}{call.seed}")]
    answer = server.post(TEXT, {"prompt": ["a", [4, 5]], "n": 2, "seed": 7})[1]
    answer = openai.types.Completion.model_validate(answer)
    texts = ["a(7, 0)", "a(7, 1)", "(4, 5)(7, 2)", "(4, 5)(7, 3)"]
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (2 * 3, 2 * 3 + 4 * 5)
    assert call_for(server, TEXT, {"prompt": [4, 5]}) == ModelCall("org/run", (4, 5))


@pytest.mark.parametrize("deltas", [[], [Delta("", "Hé", TOKENS[:1])]])
def test_completions_logprobs_whole_and_streamed(server, deltas):
    server.script = lambda call: [*deltas, reply("Héllo", reason="length", logprobs=TOKENS)]
    expected = {
        "tokens": ["Hé", "llo"],
        "token_logprobs": [-0.5, -1.5],
        "top_logprobs": [{"Hé": -0.5, "No": -9999}, {"y": -0.25, "llo": -1.5}],
        "text_offset": [0, 2],
    }
    (choice,) = openai.types.Completion.model_validate(server.post(TEXT)[1]).choices
    assert (choice.finish_reason, choice.logprobs.to_dict()) == ("length", expected)
    *pieces, last, done = server.post(TEXT, {"stream": True})[1]
    assert (last["choices"][0]["finish_reason"], done) == ("length", "[DONE]")
    for name, values in expected.items():
        assert [x for piece in pieces for x in piece["choices"][0]["logprobs"][name]] == values


@pytest.mark.parametrize(
    ("pieces", "offsets"),
    [
        ([b"a\xf0\x9f", b"\x99", b"\x82", b"b"], [0, 1, 1, 2]),
        ([b"\xf0\x9f", b"a", b"b"], [0, 1, 2]),
        ([b"a", b"<pad>", b"b"], [0, 1, 1]),
    ],
)
def test_a_tokens_offset_is_the_character_in_which_it_starts(server, pieces, offsets):
    tokens = [TokenLogprob(data, -1.0, special=data == b"<pad>") for data in pieces]
    text = b"".join(pieces).replace(b"<pad>", b"").decode(errors="replace")
    server.script = lambda call: [reply(text, logprobs=tokens)]
    assert server.post(TEXT)[1]["choices"][0]["logprobs"]["text_offset"] == offsets


def test_chat_has_openais_shapes(server):
    whole = reply("Héllo", "Hm", CALLS, logprobs=TOKENS)
    server.script = lambda call: [Delta("H", "", TOKENS[:1]), Delta("m", "Hé", []), whole]
    answer = ChatCompletion.model_validate(server.post(CHAT, {"n": 2})[1])
    first = answer.choices[0].logprobs.content[0]
    assert (first.token, first.logprob, bytes(first.bytes)) == ("Hé", -0.5, "Hé".encode())
    assert [other.logprob for other in first.top_logprobs] == [-0.5, -9999]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (3, 10)

    options = {"n": 2, "stream_options": {"include_usage": True}}
    *events, done = server.post(CHAT, options | {"stream": True})[1]
    *chunks, last = map(ChatCompletionChunk.model_validate, events)
    assert (done, last.choices, last.usage) == ("[DONE]", [], answer.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    assert all(event["choices"] for event in server.post(CHAT, {"stream": True})[1][:-1])
    with server.client.chat.completions.stream(**REQUESTS[CHAT], **options) as stream:
        streamed = stream.get_final_completion()
    for choice, expected in zip(streamed.choices, answer.choices, strict=True):
        assert (choice.finish_reason, choice.logprobs) == ("tool_calls", expected.logprobs)


def test_responses_has_openais_shapes_and_events(server):
    whole = reply("Héllo", "Hm", CALLS[:1], logprobs=TOKENS)
    server.script = lambda call: [Delta("Hm", "", TOKENS[:1]), Delta("", "Hé", []), whole]
    answer = Response.model_validate(server.post(RESPONSES, {"tools": TOOLS[RESPONSES]})[1])
    assert (answer.status, answer.usage.total_tokens) == ("completed", 8)
    assert [token.logprob for token in answer.output[1].content[0].logprobs] == [-0.5, -1.5]

    events = list(map(EVENT.validate_python, server.post(RESPONSES, {"stream": True})[1]))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert " ".join(event.type.removeprefix("response.") for event in events) == (
        "created in_progress "
        "output_item.added content_part.added reasoning_text.delta reasoning_text.done "
        "content_part.done output_item.done "
        "output_item.added content_part.added output_text.delta output_text.delta "
        "output_text.done content_part.done output_item.done "
        "output_item.added function_call_arguments.delta function_call_arguments.done "
        "output_item.done completed"
    )
    output = events[-1].response.output
    for event in events[2:-1]:
        item_id = event.item.id if "output_item" in event.type else event.item_id
        assert item_id == output[event.output_index].id
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert [token.token for event in deltas for token in event.logprobs] == ["Hé", "llo"]
    for item, expected in zip(output, answer.output, strict=True):
        assert item.model_dump(exclude={"id"}) == expected.model_dump(exclude={"id"})


def test_a_response_that_is_cut_off_is_incomplete(server):
    server.script = lambda call: [reply("", "Hm", reason="length")]
    last = EVENT.validate_python(server.post(RESPONSES, {"stream": True})[1][-1])
    assert last.type == "response.incomplete"
    for answer in (last.response, Response.model_validate(server.post(RESPONSES)[1])):
        assert answer.status == "incomplete"
        assert answer.incomplete_details.reason == "max_output_tokens"


def test_call_ids_repeat_and_only_the_first_call_can_be_asked_for(server):
    def ids(**body):
        message = server.post(CHAT, body)[1]["choices"][0]["message"]
        return [call["id"] for call in message["tool_calls"]]

    server.script = lambda call: [reply("", calls=CALLS)]
    first = ids()
    assert first == ids() and all(re.fullmatch("[A-Za-z0-9]{9}", text) for text in first)
    assert ids(parallel_tool_calls=False) == first[:1]
    (item,) = server.post(RESPONSES, {"parallel_tool_calls": False})[1]["output"]
    assert item["call_id"] == first[0]
    other_prompt = ids(messages=ASKED * 2)
    server.script = lambda call: [reply("Sure", calls=CALLS)]
    assert len({*first, *other_prompt, *ids()}) == 6


def random_text(rng):
    pieces = ["a", " ", "\n", "\r\n", "é", "😀", "\u2028", "\0", '"', "\\", "</think>", "data: "]
    return "".join(rng.choices(pieces, k=rng.choice([0, 1, 6])))


def random_events(rng):
    """A completion, after deltas that cut prefixes of its parts anywhere and in any order."""
    values = [random_text(rng), 10**30, 1.0, None, False, [{"b": random_text(rng)}], "{}"]
    calls = [
        (rng.choice("fg"), {random_text(rng): value for value in rng.sample(values, size)})
        for size in rng.choices([0, 1, 3], k=rng.choice([0, 0, 1, 3]))
    ]
    content, reasoning = random_text(rng), random_text(rng)
    whole = reply(content, reasoning, calls, logprobs=rng.choice([None, TOKENS]))
    deltas = []
    for _ in range(rng.randrange(4)):
        thought, spoken = rng.choices([0, 0, 2, 99], k=2)
        deltas.append(Delta(reasoning[:thought], content[:spoken], []))
        reasoning, content = reasoning[thought:], content[spoken:]
    return [*deltas, whole]


def chat_turn(client, history, streamed):
    """What an agent adds to its history: the reply, and a result for each call."""
    if streamed:
        with client.chat.completions.stream(model="org/run", messages=history) as stream:
            message = stream.get_final_completion().choices[0].message
    else:
        answer = client.chat.completions.create(model="org/run", messages=history)
        message = answer.choices[0].message
    calls = message.tool_calls or ()
    return [message], [{"role": "tool", "tool_call_id": c.id, "content": "2"} for c in calls]


def responses_turn(client, history, streamed):
    if streamed:
        with client.responses.stream(model="org/run", input=history) as stream:
            events, answer = list(stream), stream.get_final_response()
        for position, item in enumerate(answer.output):
            deltas = [e for e in events if e.type.endswith(".delta") and e.output_index == position]
            text = item.arguments if item.type == "function_call" else item.content[0].text
            assert "".join(event.delta for event in deltas) == text
    else:
        answer = client.responses.create(model="org/run", input=history)
    ids = [item.call_id for item in answer.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": text, "output": "2"} for text in ids]
    return answer.output, results


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("turn", [chat_turn, responses_turn])
def test_a_reply_that_is_sent_back_is_the_message_that_was_sampled(server, turn, streamed):
    rng = random.Random(0)
    for _ in range(25):
        history, expected = list(ASKED), list(ASKED)
        for _ in range(4):
            events = random_events(rng)
            server.script = lambda call, events=events: events
            added, results = turn(server.client, history, streamed)
            for message in (prompt := copy.deepcopy(server.calls[-1].prompt)):
                message.pop("tool_call_id", None)
                for call in message.get("tool_calls", ()):
                    del call["id"]
            assert repr(prompt) == repr(expected)  # 1.0 is not 1, and keys keep their order
            message = events[-1].message
            names = [call["function"]["name"] for call in message.get("tool_calls", ())]
            answers = [{"role": "tool", "name": name, "content": "2"} for name in names]
            history += [*added, *(results or ASKED)]
            expected += [message, *(answers or ASKED)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_previous_response_stands_for_its_conversation(server, stream):
    server.script = lambda call: [reply("Sure", "Hm", CALLS[:1])]
    first = server.post(RESPONSES, {"instructions": "Old.", "stream": stream})[1]
    first = first[-1]["response"] if stream else first
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "2"}
    whole = call_for(server, RESPONSES, {"input": [*ASKED, *first["output"], result]})
    following = {"input": [result], "previous_response_id": first["id"]}
    assert call_for(server, RESPONSES, following) == whole
    refusal = server.refusal(RESPONSES, following, {"Authorization": "Bearer other"})
    assert refusal == (400, "previous_response_not_found", "previous_response_id")


@pytest.mark.parametrize(("bound", "most"), [("MOST_RESPONSES", 2), ("MOST_BYTES", 2500)])
def test_only_recent_responses_are_kept(server, monkeypatch, bound, most):
    def make(**body):
        return server.post(RESPONSES, {"input": "x" * 1000} | body)[1]["id"]

    def is_kept(name):
        return server.post(RESPONSES, {"previous_response_id": name, "store": False})[0] == 200

    monkeypatch.setattr(history, bound, most)
    first, second = make(), make()
    assert is_kept(first)
    third, unstored = make(), make(store=False)
    assert list(map(is_kept, (first, second, third, unstored))) == [True, False, True, False]
