import csv
import io

from rich.console import Console

from ray_rlhf.config.goal import Goal
from ray_rlhf.records import Reading, Trial
from ray_rlhf.reporting.standings import Standings


def standings(*figures, sign=1, text="a"):
    trials = [
        Trial(number, {"text": text}, status, [Reading(1, value, 0.03, 0)], trainable=1)
        for number, (status, value) in enumerate(figures, 1)
    ]
    return Standings(Goal("eval/reward", sign, None), ["text"], trials)


def test_only_a_finished_trial_wins_and_near_ones_are_named():
    figures = [("failed", 9), ("stopped", 9), *(("finished", v) for v in (0.86, 0.9, 0.85))]
    best, _, near = standings(*figures).verdict()
    assert "trial 004: eval/reward 0.900 ± 0.030" in best and near.endswith(": 003")
    assert "trial 005" in standings(*figures, sign=-1).verdict()[0]
    assert len(standings(("finished", 0.5), ("finished", 0.9)).verdict()) == 2


def test_text_stays_text():
    shown = standings(("finished", -1.5), text="=1+[red]\x1b")
    (row,) = csv.DictReader(io.StringIO(shown.spreadsheet()))
    assert (row["text"], row["eval/reward"]) == ("'=1+[red]\x1b", "-1.5")
    console = Console(file=io.StringIO(), width=200)
    console.print(shown.table())
    assert r"=1+[red]\x1b" in console.file.getvalue()
