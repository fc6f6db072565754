import json
import shutil
from statistics import fmean

import pytest

import ray_rlhf
from ray_rlhf.runs.journal import Journal
from tests import kit

VOWELS = "rewards.0={type: function, path: 'mine.py:vowels'}"
ONLINE = ["algorithm.name=ppo", "train.batch_size=8", VOWELS]


@pytest.mark.parametrize(
    "overrides",
    [
        [VOWELS, "data.eval_fraction=0.5"],
        ["algorithm.name=reward_model"],
        ["algorithm.name=reward_model", "lora=null"],
        ["algorithm.name=dpo", "model.adapter=start"],
        ["algorithm.name=dpo", "lora=null"],
        ["algorithm.name=ilql", VOWELS],
        ["algorithm.name=ilql", "lora=null", "model.name={t5}", VOWELS],
        [*ONLINE, "model.adapter=start"],
    ],
    ids=" ".join,
)
def test_eval_repeats_a_runs_last_evaluation_wherever_it_has_moved(project, t5, overrides):
    if "model.adapter=start" in overrides:
        ray_rlhf.train("offline.yaml", ["output_dir=start"])
    run = ray_rlhf.train("offline.yaml", [one.replace("{t5}", t5) for one in overrides])
    first, *_, last = kit.json_lines(run / "metrics.jsonl")
    expected = {name: value for name, value in last.items() if name.startswith("eval/")}
    scores = Journal(run).eval_scores()
    assert list(scores) == [0, 3] and scores[3].keys() & {"eval/reward", "eval/loss"}
    for name, values in scores[3].items():
        assert fmean(values) == pytest.approx(last[name])
    found = json.loads(kit.command("eval", shutil.move(run, "moved"), "--json").stdout)
    assert found == pytest.approx(expected, abs=1e-4)
    assert found != pytest.approx({name: first[name] for name in found}, abs=1e-2)


def test_logged_samples_have_their_gold_answer(project):
    kit.write_lines(project / "gold.jsonl", [{"prompt": "what", "answer": 7}, {"prompt": "the"}])
    run = ray_rlhf.train("offline.yaml", [*ONLINE, "data.eval=gold.jsonl", "train.steps=1"])
    lines = kit.json_lines(run / "eval_samples.jsonl")[:2]
    assert [line.get("gold", "absent") for line in lines] == ["7", "absent"]
    assert [one.gold for one in Journal(run).first_and_last_samples()[0]] == ["7", None]


def test_eval_takes_other_data_and_says_when_it_has_none(project):
    run = ray_rlhf.train("offline.yaml", ["data.eval=null"])
    assert "held no data out" in kit.command("eval", run, status=2).stderr
    assert kit.command("eval", run, "data.eval=rows.jsonl").stdout.startswith("eval/loss")
    assert f"give {run}" in kit.command("eval", run / "adapter", status=2).stderr
    shutil.rmtree(run / "adapter")
    assert "has not finished" in kit.command("eval", run, status=2).stderr


def test_eval_never_scores_rows_that_were_trained_on(project):
    run = ray_rlhf.train("offline.yaml", ["data.eval_fraction=0.25"])
    assert len({kit.command("eval", run, f"seed={seed}").stdout for seed in range(4)}) == 1
    assert "lora is fixed" in kit.command("eval", run, "lora.rank=2", status=2).stderr
    kit.write_lines(project / "rows.jsonl", kit.ROWS[::-1])
    assert "no longer give the rows" in kit.command("eval", run, status=2).stderr
