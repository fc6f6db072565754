import csv
import io
import re

import pytest
from rich.console import Console

from ray_rlhf.sweeps.leaderboard import Leaderboard
from ray_rlhf.sweeps.objective import Objective
from ray_rlhf.sweeps.trial import Details, Reading, Trial


def leaderboard(*figures, sign=1, text="a"):
    trials = [
        Trial(number, {"text": text}, status, [Reading(1, value, 0.03, 0)], trainable=1)
        for number, (status, value) in enumerate(figures, 1)
    ]
    return Leaderboard(Objective("eval/reward", sign, None), ["text"], trials)


def test_only_a_finished_trial_wins_and_near_ones_are_named():
    figures = [("failed", 9), ("stopped", 9), *(("finished", v) for v in (0.82, 0.9, 0.78))]
    best, _, near = leaderboard(*figures).verdict()
    assert "trial 004: eval/reward 0.900 ± 0.030" in best and near.endswith(": 003")
    assert "trial 005" in leaderboard(*figures, sign=-1).verdict()[0]
    assert len(leaderboard(("finished", 0.5), ("finished", 0.9)).verdict()) == 2


def test_a_baseline_is_a_row_if_the_trials_share_it_and_otherwise_a_column():
    board = leaderboard(("finished", 0.5), ("finished", 0.9))
    for trial in board.trials:
        trial.details = Details(baseline=Reading(0, 0.85, 0.03, 0))
    columns = {column.head: column.cells for column in board.columns(board.ordered())}
    assert columns["trial"] == ["002", "001", "baseline"]
    assert columns["eval/reward"][-1] == "0.850 ± 0.030"
    assert "not clearly better than the untrained model: 0.850" in board.verdict()[-1]

    board.trials[1].details.baseline = Reading(0, 0.1, 0.03, 0)
    columns = {column.head: column.cells for column in board.columns(board.ordered())}
    assert columns["untrained baseline"] == ["0.100 ± 0.030", "0.850 ± 0.030"]
    assert len(board.verdict()) == 2


def test_text_stays_text():
    shown = leaderboard(("finished", -1.5), text="=1+[red]\x1b")
    (row,) = csv.DictReader(io.StringIO(shown.spreadsheet()))
    assert (row["text"], row["eval/reward"]) == ("'=1+[red]\x1b", "-1.5")
    console = Console(file=io.StringIO(), width=200)
    console.print(shown.table(200))
    assert r"=1+[red]\x1b" in console.file.getvalue()


def test_a_narrow_table_folds_no_number():
    values = {"rank": 16, "alpha": 32, "num_layers_unfrozen": -1, "learning_rate": 0.000803}
    trial = Trial(1, values, "finished", [Reading(24, 0.985, 0.011, 17.6)], trainable=1_179_648)
    trial.steps = 24
    console = Console(file=io.StringIO(), width=80)
    console.print(Leaderboard(Objective("eval/reward", 1, 8), list(values), [trial]).table(80))
    row = " ".join(console.file.getvalue().splitlines()[-1].split())
    assert row == "001 16 32 -1 0.000803 0.985 ± 0.011 17.60 24 over max_kl"


@pytest.mark.parametrize(
    ("columns", "named"),
    [
        ({"a": [1, 1, 4, 4], "b": ["x", "y", "x", "y"], "c": [2, -1, -1, 2]}, []),
        ({"a": [1, 1, 4, 4], "b": ["x", "y", "x", "y"], "c": [8, 8, 2, 2]}, ["a and c"]),
        ({"a": [1, 4], "b": [["q"], None], "c": [0.1, 0.2], "d": [3, 3]}, ["a, b and c"]),
        ({"a": [1, 2, 3, 1, 2, 3], "b": [5, 9, 1, 5, 9, 1]}, ["a and b"]),
        ({"a": [1, 2, 4, -1], "b": [1e-5, 1e-4, 1e-3, 1.0]}, ["a and b"]),
        ({"a": [0.1, 0.2, 0.3, 0.4], "b": [1e-4, 1.0, 1e-5, 1e-3]}, []),
        ({"a": [1], "b": [2]}, []),
    ],
)
def test_the_verdict_names_the_settings_that_changed_together(columns, named):
    trials = [
        Trial(n, dict(zip(columns, row, strict=True)), "finished", [Reading(1, n, 0.01, 0)])
        for n, row in enumerate(zip(*columns.values(), strict=True))
    ]
    lines = Leaderboard(Objective("eval/reward", 1, None), list(columns), trials).verdict()[2:]
    assert [re.search("effects of (.*), which", line)[1] for line in lines] == named


@pytest.mark.parametrize(("status", "lines"), [("stopped", 2), ("failed", 3), ("running", 3)])
def test_a_trial_without_a_result_separates_no_settings(status, lines):
    rows = [(1, 1, "finished"), (2, 2, "finished"), (1, 2, status)]
    trials = [
        Trial(n, {"a": a, "b": b}, state, [Reading(1, n, 0.01, 0)])
        for n, (a, b, state) in enumerate(rows)
    ]
    board = Leaderboard(Objective("eval/reward", 1, None), ["a", "b"], trials)
    assert len(board.verdict()) == lines
