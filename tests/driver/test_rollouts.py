"""Sampling and scoring beside learning."""

import threading

import pytest

import ray_rlhf
from ray_rlhf.cluster.inline import InlineWorkers
from tests import kit, tiny


def train(*overrides, **given):
    return ray_rlhf.train(
        "tiny.yaml", ["cluster.inline=true", "data.eval=null", *overrides], **given
    )


@pytest.mark.parametrize("lag", [1, 2])
def test_a_step_is_sampled_from_the_adapter_of_a_fixed_earlier_step(project, gpt2, lag):
    staleness = f"rollout.max_staleness={lag}"
    first = train(staleness, "train.steps=1", "output_dir=first")
    run = train(staleness, f"train.steps={lag + 2}")
    base, trained = tiny.plain(gpt2), tiny.plain(gpt2, first / "adapter")
    for line in kit.json_lines(run / "samples.jsonl"):
        sample = kit.sample(line["prompt_ids"], line["response_ids"])
        model = trained if line["step"] == lag + 2 else base
        kit.assert_close(kit.plain_logprobs(model, [sample]).sum(), line["logprob"])
    for line in kit.json_lines(run / "metrics.jsonl")[1:]:
        assert line["policy/logprob_gap"] < 1e-5 < 1e-2 < line["policy/stale_gap"]


@pytest.mark.parametrize("lag", [0, 1])
def test_sampling_in_the_learner_changes_nothing(project, lag):
    staleness = f"rollout.max_staleness={lag}"
    kit.assert_same_run(
        train(staleness, "rollout.workers=0", "output_dir=own"), train(staleness), 1e-6
    )


def test_a_step_is_learnt_while_the_next_is_being_scored(project):
    metrics = project / "runs/tiny/metrics.jsonl"

    def waits_for_step_1(responses, trainer_state):
        while trainer_state.global_step == 1 and not metrics.exists():
            threading.Event().wait(0.01)
        return [float(threading.current_thread() is threading.main_thread())] * len(responses)

    reward = ray_rlhf.FunctionReward.of(waits_for_step_1, timeout=60)
    train("rollout.max_staleness=1", rewards=reward)
    assert [line["reward/mean"] for line in kit.json_lines(metrics)] == [0, 0, 0]


def test_scoring_starts_while_later_chunks_are_still_sampled(project, monkeypatch):
    def start_scoring(workers, chunk, *others, real=InlineWorkers.start_scoring):
        started.append((len(chunk), workers.sampler.engine.decode_steps))
        return real(workers, chunk, *others)

    started = []
    monkeypatch.setattr(InlineWorkers, "start_scoring", start_scoring)
    (metrics,) = kit.json_lines(train("rollout.chunk_size=6", "train.steps=1") / "metrics.jsonl")
    assert started == [(6, 6), (6, 12), (4, 18)] and metrics["rollout/decode_steps"] == 18
    tokens = metrics["rollout/tokens_per_second"] * metrics["time/rollout"]
    assert tokens == pytest.approx(16 * metrics["response/length"])
    assert metrics["learn/tokens_per_second"] * metrics["time/learn"] > tokens


def test_without_a_kl_penalty_only_evaluations_measure_it(project):
    run = train("algorithm.kl_coef=0", "data.eval=eval_prompts.jsonl")
    last = kit.json_lines(run / "metrics.jsonl")[-1]
    assert last["kl/mean"] is None and last["eval/kl"] != 0


def test_a_rewards_fault_ends_a_run_that_overlaps(project):
    with pytest.raises(ray_rlhf.RewardError, match="ZeroDivisionError"):
        train("rollout.max_staleness=1", "rewards.0.path=mine.py:broken")
