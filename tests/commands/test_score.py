import json
from pathlib import Path

from tests import kit

REWARDS = (
    "rewards=[{type: math, weight: 2}, {type: function, path: 'mine.py:vowels', eval_only: true}]"
)
ROWS = [
    {"prompt": "q", "response": "so #### 4", "answer": "4"},
    {"prompt": kit.chat("q"), "response": "5", "reward_model": {"ground_truth": "4"}},
    {"messages": kit.chat("q", "unmarked")},
]


def test_each_row_is_scored_in_turn_with_no_policy_weights(project, gpt2):
    kit.write_lines(Path("prompts.jsonl"), ROWS)
    Path("light").mkdir()
    for file in Path(gpt2).glob("*.json"):
        Path("light", file.name).write_bytes(file.read_bytes())
    printed = kit.command("score", "tiny.yaml", REWARDS, "model.name=light", "--json").stdout
    assert [json.loads(line) for line in printed.splitlines()] == [
        {"reward": 2, "rewards": {"math": 1, "vowels": 1}},
        {"reward": 0, "rewards": {"math": 0, "vowels": 0}},
        {"reward": None, "rewards": {"math": None, "vowels": 3}},
    ]
    summary = kit.command("score", "tiny.yaml", "rewards=[{type: math}]").stdout
    assert "math: mean 0.5000, from 0 to 1; 1 of 3 rows have none" in summary
    assert not Path("runs").exists()


def test_a_responses_tool_calls_reach_the_rewards(project):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 7}'}}
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    kit.write_lines(Path("prompts.jsonl"), [{"messages": [*kit.chat("q"), reply]}])
    Path("calls.py").write_text(
        "def first(response_messages):\n"
        "    return [m['tool_calls'][0]['function']['arguments']['a'] for m in response_messages]"
    )
    reward = "rewards=[{type: function, path: 'calls.py:first'}]"
    assert json.loads(kit.command("score", "tiny.yaml", reward, "--json").stdout)["reward"] == 7


def test_rows_without_responses_are_refused(project):
    assert "line 1: the columns found" in kit.command("score", "tiny.yaml", status=2).stderr
