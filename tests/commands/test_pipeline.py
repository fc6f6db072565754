import re

import pytest
import yaml

from tests import kit

STAGES = {
    "sft": {},
    "judge": {"algorithm": {"name": "reward_model"}},
    "ppo": {
        "model": {"adapter": "sft"},
        "algorithm": {"name": "ppo", "critic": "separate", "critic_init": "judge"},
        "data": {"train": "prompts.jsonl"},
        "rewards": [{"type": "model", "name": "judge"}],
        "train": {"steps": 1, "batch_size": 4},
    },
}


@pytest.fixture(autouse=True)
def pipeline(project):
    shared = yaml.safe_load((project / "offline.yaml").read_text())
    (project / "all.yaml").write_text(yaml.safe_dump(shared | {"stages": STAGES}, sort_keys=False))


def trained(*overrides):
    printed = kit.command("train", "all.yaml", *overrides).stdout
    return re.findall(r"The result is in .*/(\w+)/adapter", printed)


def test_a_stage_runs_again_only_if_it_or_one_that_it_names_is_started_afresh(project):
    assert trained() == ["sft", "judge", "ppo"]
    assert kit.json_lines(project / "runs/all/ppo/metrics.jsonl")[0]["eval/kl"] == 0
    (project / "runs/all").rename(project / "moved")
    assert trained("output_dir=moved", "learner.micro_batch_tokens=64") == []
    for change in "stages.judge.seed=1", "stages.judge.train.steps=4":
        refusal = kit.command("train", "all.yaml", "output_dir=moved", change, status=2).stderr
        assert f"stages.{'judge' if 'seed' in change else 'ppo'}.train.resume=false" in refusal
    assert trained("output_dir=moved", "stages.judge.train.resume=false") == ["judge", "ppo"]
    assert (project / "moved/judge/previous/1/adapter").is_dir()


def test_each_stage_starts_where_the_last_ended_above_a_whole_model(project):
    stages = "{a: {lora: null}, b: {model: {adapter: a}}, c: {model: {adapter: b}}}"
    (project / "all.yaml").write_text(f"{(project / 'offline.yaml').read_text()}stages: {stages}")
    assert "train that first" in kit.command("data", "all.yaml", "--stage=b", status=2).stderr
    trained()
    a, b, c = (kit.json_lines(project / "runs/all" / name / "metrics.jsonl") for name in "abc")
    for before, after in ((a, b), (b, c)):
        assert after[0]["eval/loss"] == pytest.approx(before[-1]["eval/loss"], abs=1e-4)


def test_a_stage_may_not_hold_out_what_any_stage_that_it_starts_from_trains_on(project):
    stages = "{a: {}, b: {model: {adapter: a}}, c: {model: {adapter: b}}}"
    (project / "all.yaml").write_text(f"{(project / 'offline.yaml').read_text()}stages: {stages}")
    swapped = "data.train=eval_rows.jsonl", "data.eval=rows.jsonl"
    given = [f"stages.{name}.{setting}" for name in "bc" for setting in swapped]
    given.append("stages.b.data.eval=null")
    refusal = kit.command("train", "all.yaml", *given, status=2).stderr
    assert "stage c: it starts from a, which trains on the prompts of 4 of its 4" in refusal
    assert not (project / "runs").exists()
    assert trained(*given, "stages.b.model.adapter=null", "train.steps=1") == ["a", "b", "c"]


def test_after_a_failure_it_goes_on_from_the_stage_that_failed():
    broken = "stages.ppo.rewards.0={type: function, path: 'mine.py:broken'}"
    assert "ZeroDivisionError" in kit.command("train", "all.yaml", broken, status=1).stderr
    assert trained() == ["ppo"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=absent.jsonl", "absent.jsonl does not exist"),
        ("algorithm={name: dpo}", "line 1: the columns found are prompt"),
        ("rewards.0.name=sft", "does not train a reward model"),
        ("rollout.max_new_tokens=2000", "holds only 1024 tokens"),
        ("rewards=[]", "needs at least one"),
        ("rewards.0={type: function, path: 'mine.py:vowel'}", "did you mean 'vowels'?"),
        ("model.num_layers_unfrozen=9", "has only 3 decoder blocks"),
    ],
)
def test_a_slip_in_the_last_stage_shows_before_the_first_runs(project, override, message):
    printed = kit.command("train", "all.yaml", f"stages.ppo.{override}", status=2).stderr
    assert "stage ppo: " in printed and message in printed
    assert not (project / "runs").exists()
