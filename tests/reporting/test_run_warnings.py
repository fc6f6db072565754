"""Each alarm, on a run that is made to go wrong in its way."""

import re

import pytest

import ray_rlhf
from ray_rlhf.reporting.run_warnings import WarningMonitor
from ray_rlhf.rollout.rows import StopCriteria
from tests import kit, tiny

REWARDS = """
def high(completion_ids):
    return list(map(sum, completion_ids))
def low(completion_ids):
    return [-sum(ids) for ids in completion_ids]
def never(responses):
    return [0 for _ in responses]
def long(completion_ids):
    return [len(ids) for ids in completion_ids]
"""
GREEDY = ["algorithm.kl_coef=0", "train.learning_rate=0.03", "rewards.0.path=wrong.py:high"]


def warnings(capsys, *overrides):
    """Those in the terminal, which are those in the report."""
    run = ray_rlhf.train("tiny.yaml", ["cluster.inline=true", "eval.every=0", *overrides])
    printed = re.findall(r"warning at step \d+: (.*)", capsys.readouterr().out)
    assert (run / "report.html").read_text().count('class="warning"') == len(printed)
    return printed


def once(printed, sign, setting):
    (found,) = [text for text in printed if sign in text]
    assert setting in found


@pytest.fixture(autouse=True)
def wrong(project):
    (project / "wrong.py").write_text(REWARDS)


def test_a_sound_run_has_none(capsys):
    assert warnings(capsys, "train.steps=12", "train.learning_rate=1e-3") == []


def test_with_no_penalty_kl_runs_away_entropy_collapses_and_the_judge_is_gamed(project, capsys):
    kit.write_lines(project / "prompts.jsonl", [{"prompt": p} for p in kit.PROMPTS * 8])
    judge = "rewards.1={type: function, path: 'wrong.py:low', eval_only: true}"
    sharp = tiny.language_model(project / "sharp", "gpt2", initializer_range=0.5)
    own = [f"model.name={sharp}", "train.steps=30", "rollout.max_new_tokens=12"]
    printed = warnings(capsys, *GREEDY, judge, *own)
    once(printed, "KL is running away", "algorithm.kl_coef")
    once(printed, "Entropy is collapsing", "algorithm.kl_coef")
    once(printed, "while 'low' went from", "algorithm.kl_coef")


def test_rounding_parts_sampler_and_learner(capsys, monkeypatch):
    """How far bfloat16 parts them depends on the processor, so the gap is put in."""
    append = StopCriteria.append

    def lowered(criteria, row, token, logprob, *rest):
        append(criteria, row, token, logprob - 0.2, *rest)

    monkeypatch.setattr(StopCriteria, "append", lowered)
    once(warnings(capsys, "model.dtype=bfloat16"), "disagree", "model.dtype")


def test_a_reward_that_is_never_earned(capsys):
    printed = warnings(capsys, "rewards.0.path=wrong.py:never", "train.steps=12")
    once(printed, "100% of the groups", "rollout.samples_per_prompt")


def test_answers_with_no_room(project, capsys):
    kit.write_lines(project / "prompts.jsonl", [{"prompt": kit.chat("what")}])
    once(warnings(capsys), "are cut off", "rollout.max_new_tokens")


def test_continuations_that_learn_not_to_end_and_a_resume_does_not_repeat_it(tmp_path, capsys):
    brief = tiny.language_model(tmp_path / "brief", "gpt2", lambda m: tiny.eager_to_end(m, 6.0))
    own = [*GREEDY, f"model.name={brief}", "rewards.0.path=wrong.py:long"]
    once(warnings(capsys, *own, "train.steps=16"), "are cut off", "algorithm.missing_eos_penalty")
    ray_rlhf.train("tiny.yaml", [*own, "cluster.inline=true", "train.steps=17"])
    assert "are cut off" not in capsys.readouterr().out


def test_an_evaluation_that_comes_after_its_step_counts_once():
    """As from a `Trainer`."""
    monitor, step = WarningMonitor(kit.settings()), {"response/length": 8.0}
    evaluated = step | {"eval/reward": 1.0, "eval/kl": 99.0}
    given = [monitor.check(1, metrics) for metrics in (step, evaluated, evaluated)]
    assert list(map(len, given)) == [0, 1, 0] and "KL is running away" in given[1][0].text
    assert len(monitor.latest) == len(monitor.evaluations) == 1
