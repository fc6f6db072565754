"""KTO's rows."""

import json
from pathlib import Path

import pytest

from tests import kit


def shown(name, *overrides, status=0):
    given = "algorithm.name=kto", f"data.train={name}", "data.eval=null", *overrides
    result = kit.command("data", "offline.yaml", *given, "--json", status=status)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def test_labels_are_read_as_spreadsheets_and_pandas_save_them(project):
    labels = ["TRUE", "False", "1", "0.0", "-1", " yes", "no"]
    Path("a.csv").write_text("prompt,completion,Label\n" + "".join(f"a,b,{x}\n" for x in labels))
    rows, notes = shown("a.csv")
    assert [row["reward"] for row in rows] == [1, 0, 1, 0, 0, 1, 0]
    assert "3 rows are labelled true, and 4 false" in notes and "not used" not in notes


def test_a_conversations_label_is_for_its_last_turn_only(project):
    kit.write_lines(Path("a.jsonl"), [{"messages": kit.chat(*"abcd"), "kto_tag": False}])
    (row,), _ = shown("a.jsonl")
    assert row["reward"] == 0 and "".join(map(str, row["loss_mask"])).count("01") == 1
    assert row["loss_mask"][-1] and sum(row["loss_mask"]) <= 3


def test_a_pair_becomes_two_rows_on_the_same_side_of_the_split(project):
    rows, _ = shown("rows.jsonl", "data.eval_fraction=0.25")
    assert [row["reward"] for row in rows] == [1, 0] * 3
    assert all(("good" in row["text"]) == row["reward"] for row in rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": "b"}, "needs a 'label' of true or false"),
        ({"prompt": "a", "completion": "b", "label": 4}, "'label' should be true or false"),
        ({"text": "a", "label": 1}, "needs a prompt and a response"),
    ],
)
def test_a_row_without_a_clear_label_is_refused(project, row, message):
    kit.write_lines(Path("a.jsonl"), [row])
    assert message in " ".join(shown("a.jsonl", status=2)[1].split())
