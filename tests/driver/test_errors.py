"""An error between two updates saves the last step first."""

from pathlib import Path

import pytest

import ray_rlhf
from ray_rlhf.rollout.sampler import NativeSampler
from tests import kit

FAILING = """
import os
def vowels(responses, trainer_state):
    if os.environ.get("FAIL") == f"{trainer_state.global_step} {len(responses)}":
        raise ConnectionError("down")
    return [sum(map(text.count, 'aeiou')) for text in responses]
"""


def train(*overrides, status=0):
    return kit.command("train", "tiny.yaml", "cluster.inline=true", *overrides, status=status)


@pytest.fixture(autouse=True)
def _reward(project):
    Path("mine.py").write_text(FAILING)


def test_a_reward_that_raises_at_step_9_of_10_loses_nothing(monkeypatch):
    given = ["train.steps=10", "train.batch_size=8", "rollout.max_staleness=2"]
    train(*given, "output_dir=whole")
    monkeypatch.setenv("FAIL", "8 8")
    failed = train(*given, status=1)
    assert "ConnectionError: down" in failed.stderr and "Step 8 is saved" in failed.stdout
    monkeypatch.delenv("FAIL")
    assert "checkpoint of step 8" in train(*given).stdout
    kit.assert_same_run(Path("runs/tiny"), Path("whole"))


def test_an_evaluation_that_failed_is_made_on_resuming(monkeypatch):
    whole = ray_rlhf.train("tiny.yaml", ["cluster.inline=true", "output_dir=whole"])
    monkeypatch.setenv("FAIL", "2 4")
    assert "Step 3 is saved" in train(status=1).stdout
    monkeypatch.delenv("FAIL")
    train()
    kit.assert_same_run(run := Path("runs/tiny"), whole)
    for name in ("eval_scores.jsonl", "samples.jsonl", "best/best.json"):
        assert (run / name).read_bytes() == (whole / name).read_bytes()


def test_a_sampler_that_fails_on_stale_weights_leaves_the_latest_to_save(monkeypatch):
    given = ["rollout.workers=0", "rollout.max_staleness=2", "data.eval=null", "train.steps=4"]
    train(*given, "output_dir=whole")
    train(*given, "train.steps=2")
    generate, calls = NativeSampler.generate, iter(["step 3"])

    def failing(*arguments):
        if not next(calls, None):
            raise ray_rlhf.RunError("the sampler broke")
        return generate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(NativeSampler, "generate", failing)
        assert "Step 3 is saved" in train(*given, status=1).stdout
    train(*given)
    kit.assert_same_run(Path("runs/tiny"), Path("whole"))
