"""Other tools' ways of writing a conversation all give the same tokens."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_rlhf import InputError
from ray_rlhf.data.split import split_rows
from tests import kit, tiny
from tests.data.templates import tokenizer

PLAIN = tokenizer("plain")
SCHEMA = {"name": "tides", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "tides", "arguments": {"port": "Oban"}}


def calling(call):
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": call}],
    }


def roles(*turns, role="role", content="content"):
    return [{role: speaker, content: said} for speaker, said in turns]


def parts(kind, value):
    return [{"type": kind, "value": value}]


OPENAI = [*kit.chat("q"), calling(CALL), *roles(("tool", "six"), ("assistant", "a"))]
FACTORY = ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "six"), ("gpt", "a")
SWIFT = ("user", "q"), ("tool_call", json.dumps(CALL)), ("tool_response", "six"), ("assistant", "a")
IN_PARTS = [
    ("user", parts("text", "q")),
    ("assistant", parts("tool_call", json.dumps(CALL))),
    *SWIFT[2:],
]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": OPENAI, "tools": TOOLS},
        {"messages": json.dumps(OPENAI), "tools": json.dumps(TOOLS)},
        {"prompt": json.dumps(OPENAI[:1]), "completion": json.dumps(OPENAI[1:]), "tools": TOOLS},
        {
            "conversations": roles(*FACTORY, role="from", content="value"),
            "tools": json.dumps([SCHEMA]),
        },
        {"messages": roles(*SWIFT), "tools": json.dumps(TOOLS)},
        {"messages": roles(*IN_PARTS), "tools": TOOLS},
    ],
)
def test_tool_conversations(build, row):
    (tokens,) = build([row], "sft", PLAIN).train[0].sequences
    assert tokens.ids == PLAIN.apply_chat_template(OPENAI, tools=TOOLS).input_ids
    assert PLAIN.decode(tokens.scored) == f"<call>{json.dumps(CALL)}</call><|im_end|>a<|im_end|>"
    assert json.dumps(TOOLS) in PLAIN.decode(build([row], "grpo", PLAIN).train[0].ids)


@pytest.mark.parametrize(
    "row",
    [
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "a"},
            "rejected": {"from": "gpt", "value": "b"},
        },
        {
            "chosen_messages": kit.chat("q", parts("text", "a")),
            "rejected_messages": kit.chat("q", "b"),
        },
        {
            "input": {"messages": kit.chat("q")},
            "preferred_output": roles(("assistant", "a")),
            "non_preferred_output": roles(("assistant", "b")),
        },
        {"messages": kit.chat("q", "a"), "rejected_response": "b"},
        {"messages": kit.chat("q", "a"), "rejected_messages": kit.chat("q", "b")},
        {"query": "q", "response": "a", "rejected_response": "b"},
    ],
)
def test_pairs(supervised, row):
    assert supervised(row, "dpo") == supervised(
        {"prompt": "q", "chosen": "a", "rejected": "b"}, "dpo"
    )


def test_a_reasoning_part(supervised):
    row = {"messages": kit.chat("q", parts("reasoning", "so") + parts("text", "a"))}
    assert "«so\n</think>\n\na<|im_end|>»" in supervised(row, "sft", tokenizer("thinks"))[0]


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_a_rows_template_arguments_and_history_reach_the_template(build, method):
    row = {"instruction": "r", "output": "b", "history": [["q", "a"]], "enable_thinking": False}
    own = tokenizer("arguments")
    found = build([row | {"chat_template_kwargs": '{"mood": "calm"}'}], method, own).train[0]
    text = own.decode(found.ids if method == "grpo" else found.sequences[0].ids)
    assert text.startswith(
        "calmFalse" + PLAIN.apply_chat_template(kit.chat("q", "a", "r"), tokenize=False)
    )


@pytest.mark.parametrize("method", ["sft", "grpo"])
def test_what_cannot_be_used_is_named(build, method):
    row = {"messages": kit.chat("q", "a"), "tools": TOOLS, "documents": ["a.txt"]}
    assert "leaves out the row's tools" in build([row], method, truncate="left").counts.lines()[0]
    notes = split_rows(kit.settings(algorithm={"name": method}), [row]).notes
    assert notes == ["Columns not used: documents"]


@pytest.mark.parametrize("weight", [0.5, -1])
def test_a_weighted_turn_is_not_trained_as_a_whole_one(build, weight):
    asked, answer = kit.chat("q", "a")
    with pytest.raises(InputError, match="1 dropped, as a turn has a weight other than 0 or 1"):
        build([{"messages": [asked, answer | {"weight": weight}]}])


def test_parquet_adds_no_keys_from_other_rows(build, tmp_path):
    calls = CALL, {"name": "tides", "arguments": {"town": "Ayr"}}
    rows = [{"messages": [*kit.chat("q"), calling(call)]} for call in calls]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert list(build(tmp_path / "rows.parquet", "sft", PLAIN).train) == list(
        build(rows, "sft", PLAIN).train
    )


def test_messages_in_a_csv_file_as_numpy_prints_them(build, tmp_path):
    rows, path = (
        [{"prompt": kit.chat("q", "a\n{b}", "r"), "completion": "c"}],
        tmp_path / "rows.csv",
    )
    pa.Table.from_pylist(rows).to_pandas().to_csv(path, index=False)
    assert "}\n {" in path.read_text() and list(build(path).train) == list(build(rows).train)
    pd.DataFrame([{"prompt": "[{'role': 'user', 'x': array([1])}]", "completion": "c"}]).to_csv(
        path
    )
    with pytest.raises(InputError, match="looks like a list of messages"):
        build(path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '["one", "two, too"]'),
        ("a.json", '{"version": 1, "data": [{"prompt": "one"}, {"prompt": "two, too"}]}'),
        ("a.json", '{"data": [\n  {"prompt": "one"},\n  {"prompt": "two, too"}\n]}'),
        ("a.csv", 'My prompts, May 2026\n\nprompt\none\n"two, too"\n'),
        ("a.csv", "Export;\n;\nid;Prompt\n1;one\n2;two, too\n"),
    ],
)
def test_other_shapes_of_a_file(build, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert [one.content for one in build(tmp_path / name, "grpo").train] == ["one", "two, too"]


def test_a_folders_notes_are_no_data(tmp_path):
    kit.write_lines(tmp_path / "prompts.jsonl", [{"prompt": "one"}])
    for name in ("NOTES.md", "requirements.txt"):
        (tmp_path / name).write_text("torch\n")
    split = split_rows(kit.settings(data={"train": str(tmp_path)}))
    assert [item.prompt for item in split.train()] == ["one"]
    assert split.notes == ["Files not used: NOTES.md, requirements.txt"]


def test_text_that_the_tokenizer_cannot_write_is_refused(build):
    mute = tiny.tokenizer()
    mute.backend_tokenizer.model = type(mute.backend_tokenizer.model)()
    with pytest.raises(InputError, match="has no token for 'q'"):
        build(["q"], "grpo", mute)
