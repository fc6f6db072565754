"""Trials that sample in one batch, and the work that trials and epochs share."""

import os
import signal
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import ray_rlhf
from ray_rlhf.cluster.inline import InlineExecutor, InlineWorkers
from ray_rlhf.core import hardware
from ray_rlhf.core.errors import ClusterBusy, RunError, WorkerLost
from ray_rlhf.models.backbone import Backbone
from ray_rlhf.rollout.step_runner import StepRunner
from ray_rlhf.sweeps import trial_runner
from ray_rlhf.training.learner import Learner
from tests import kit, tiny
from tests.cuda import simulated_cuda
from tests.shrinking import shrunk_model
from tests.sweeps.test_sweep import alone, grid, rows

SHAPES = {"lora.rank": [2, 5], "model.num_layers_unfrozen": [1, -1, 2]}
ROUNDING = 2e-5
STEADY = {"train.steps": 2, "train.adam_epsilon": 1e-4}  # or Adam would amplify rounding


def trials(folder):
    return sorted(folder.glob("trials/*"))


def total(folder, name):
    files = folder.glob("trials/*/metrics.jsonl")
    lines = (line for file in files for line in kit.json_lines(file))
    return sum(line.get(name, 0) for line in lines)


def statuses(folder):
    return [row["status"] for row in rows(folder)]


def test_each_trial_has_what_it_has_alone_in_the_decode_steps_of_one(project, capsys):
    folder = ray_rlhf.sweep(grid(SHAPES, settings=STEADY))
    assert "Up to 6 trials sample in one batch" in capsys.readouterr().out
    for trial in trials(folder):
        kit.assert_same_run(trial, own := Path(alone(trial)), within=ROUNDING)
        assert (
            kit.json_lines(trial / "metrics.jsonl")[0] == kit.json_lines(own / "metrics.jsonl")[0]
        )
    assert total(folder, "rollout/decode_steps") == 2 * 6


@pytest.mark.parametrize(
    ("model", "settings", "space"),
    [
        ("qwen3_5", {}, {"model.num_layers_unfrozen": [1, 2], "lora.alpha": [4, 32]}),
        ("bloom", {}, {"lora.rank": [1, 3], "lora.alpha": [4, 32]}),  # which is not paged
        (None, {"rollout.workers": 0, "algorithm.name": "ppo"}, SHAPES | {"lora.rank": [3]}),
        (None, {}, {"seed": [1, 2], "rollout.temperature": [0.5, 1.5], "train.batch_size": [8]}),
    ],
)
def test_a_batch_of_other_kinds_equals_trials_in_turn(project, model, settings, space):
    build = tiny.language_model if model == "bloom" else shrunk_model
    settings = STEADY | settings | ({"model.name": build(project / "own", model)} if model else {})
    together, in_turn = (
        ray_rlhf.sweep(grid(space, settings=settings, batch_trials=n, output_dir=f"runs/{n}"))
        for n in (3, 1)
    )
    assert total(together, "time/step") > 0
    for trial, expected in zip(trials(together), trials(in_turn), strict=True):
        kit.assert_same_run(trial, expected, within=ROUNDING)


@pytest.mark.parametrize("device", [nullcontext, simulated_cuda])
def test_a_prompt_goes_through_the_trunk_once_and_step_0_is_evaluated_once(
    project, monkeypatch, device
):
    through_trunk, usual = [], StepRunner.prefill

    def prefill(runner, spans, budget, record, known=None):
        through_trunk.extend(() if known else (span.sequence.prompt_key for span in spans))
        return usual(runner, spans, budget, record, known)

    monkeypatch.setattr(StepRunner, "prefill", prefill)
    space = {"lora.rank": [1, 2], "model.num_layers_unfrozen": [1, 2]}
    with device():
        folder = ray_rlhf.sweep(grid(space, settings={"train.steps": 1}))
    assert statuses(folder) == ["finished"] * 4
    assert sorted(map(through_trunk.count, set(through_trunk))) == [1] * 3 + [2] * 4


def test_a_stopped_trials_place_goes_to_the_next_at_once(project):
    space = {"train.steps": [1, 4, 2, 3]}
    folder = ray_rlhf.sweep(
        grid(space, settings={"data.eval": None}, batch_trials=2, metric="loss")
    )
    assert statuses(folder) == ["finished"] * 4
    assert total(folder, "rollout/decode_steps") == 6 * 6  # 1, 2 and 3 steps, beside the 4


def test_trials_that_cannot_share_a_batch_get_their_own(project):
    space = {"lora.rank": [1, 2], "rollout.max_new_tokens": [3, 5]}
    folder = ray_rlhf.sweep(grid(space, settings={"train.steps": 1}))
    assert statuses(folder) == ["finished"] * 4
    assert total(folder, "rollout/decode_steps") == 3 + 5


def test_auto_follows_memory(project, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "memory_gb", lambda on_gpu: 1.0)
    folder = ray_rlhf.sweep(grid({"lora.rank": [1, 2]}, settings={"train.steps": 1}))
    assert "in one batch" not in capsys.readouterr().out
    assert total(folder, "rollout/decode_steps") == 2 * 6


def test_a_trial_that_diverges_raises_or_runs_out_of_memory_fails_alone(project, monkeypatch):
    usual = Learner.learn

    def learn(learner, *arguments):
        metrics, rank = usual(learner, *arguments), learner.spec.model.lora.rank
        if rank == 2:
            learner.model.trained()[0].data.fill_(torch.nan)
        if rank in (3, 4):
            raise ZeroDivisionError("mine") if rank == 3 else torch.OutOfMemoryError()
        return metrics

    monkeypatch.setattr(Learner, "learn", learn)
    folder = ray_rlhf.sweep(grid({"lora.rank": [1, 2, 3, 4, 5]}, settings=STEADY))
    assert statuses(folder) == ["finished", "failed", "failed", "failed", "finished"]
    causes = [row["cause"] for row in rows(folder)[1:4]]
    assert all(a in b for a, b in zip(("not finite", "mine", "memory"), causes, strict=True))
    kit.assert_same_run(trials(folder)[4], Path(alone(trials(folder)[4])), within=ROUNDING)


@pytest.fixture
def hosts(monkeypatch):
    """The workers that have been started."""
    started, usual = [], InlineExecutor.start

    def start(*arguments):
        started.append(usual(*arguments))
        return started[-1]

    monkeypatch.setattr(InlineExecutor, "start", start)
    return started


def test_a_first_trial_that_cannot_be_loaded_fails_alone(project, monkeypatch):
    usual = Learner.__init__

    def build(learner, spec, *arguments):
        1 / spec.algorithm.kl_coef
        usual(learner, spec, *arguments)

    monkeypatch.setattr(Learner, "__init__", build)
    space = {"algorithm.kl_coef": [0, 0.1, 0.2]}
    folder = ray_rlhf.sweep(grid(space, settings={"train.steps": 1}))
    assert statuses(folder) == ["failed", "finished", "finished"]
    assert total(folder, "rollout/decode_steps") == 6


def test_a_trial_does_not_score_on_workers_that_another_took_down(project, monkeypatch, hosts):
    learn, score = Learner.learn, InlineWorkers.start_scoring

    def learning(learner, *arguments):
        if learner.spec.model.lora.rank == 1:
            hosts[-1].rank.sound = False
            raise RunError("the first trial's")
        return learn(learner, *arguments)

    def scoring(*arguments):
        if not hosts[-1].sound:  # as Ray's workers do
            raise RunError("the first trial's")
        return score(*arguments)

    monkeypatch.setattr(Learner, "learn", learning)
    monkeypatch.setattr(InlineWorkers, "start_scoring", scoring)
    folder = ray_rlhf.sweep(grid({"lora.rank": [1, 2]}, settings={"train.steps": 1}))
    assert statuses(folder) == ["failed", "finished"]


def test_a_batch_that_always_takes_its_workers_down_ends(project, monkeypatch, hosts):
    def weights(workers, version):
        assert len(hosts) < 4
        workers.rank.sound = False
        raise RunError("it is stuck")

    monkeypatch.setattr(InlineWorkers, "weights", weights)
    settings = {"data.eval": None, "cluster.max_restarts": 1}
    with pytest.raises(RunError):
        ray_rlhf.sweep(grid({"lora.rank": [1, 2]}, settings=settings, metric="loss"))
    assert len(hosts) == 2
    assert all("it is stuck" in row["cause"] for row in rows(Path("runs/sweep")))


def test_a_batch_that_loses_its_room_leaves_all_its_trials_to_others(project, monkeypatch):
    run = trial_runner.TrialRunner.run

    def busy(*arguments):
        raise ClusterBusy("there is no room")

    def run_twice(runner):
        with monkeypatch.context() as patch:

            def lose(learner, *arguments):
                patch.setattr(InlineWorkers, "add_trial", busy)
                raise WorkerLost("a node was lost")

            patch.setattr(Learner, "learn", lose)
            assert isinstance(run(runner), ClusterBusy)
        return run(runner)

    monkeypatch.setattr(trial_runner.TrialRunner, "run", run_twice)
    folder = ray_rlhf.sweep(grid({"lora.rank": [1, 2]}, settings={"train.steps": 1}))
    assert statuses(folder) == ["finished"] * 2


def test_an_interrupted_batch_saves_every_trial_and_goes_on(project):
    def interrupting(responses, trainer_state):
        if trainer_state.global_step == 1 and not Path("done").exists():
            Path("done").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return [text.count("a") for text in responses]

    sweep = grid({"lora.rank": [1, 2, 3]}, settings=STEADY | {"train.steps": 3})
    with pytest.raises(KeyboardInterrupt):
        ray_rlhf.sweep(sweep, rewards=interrupting)
    assert [row["steps"] for row in rows(Path("runs/sweep"))] == ["2"] * 3
    resumed = ray_rlhf.sweep(sweep, rewards=interrupting)
    unbroken = ray_rlhf.sweep(sweep | {"output_dir": "unbroken"}, rewards=interrupting)
    for trial, expected in zip(trials(resumed), trials(unbroken), strict=True):
        kit.assert_same_run(trial, expected)


@pytest.fixture
def passes(monkeypatch):
    """The tokens that the lowest and the top block compute after loading, without a gradient."""
    counts, usual = {0: 0, -1: 0}, Backbone.__init__

    def build(backbone, *arguments):
        usual(backbone, *arguments)
        for number in counts:

            def count(module, args, number=number):
                counts[number] += args[0].shape[1] * (not torch.is_grad_enabled())

            backbone._blocks[number].mlp.register_forward_pre_hook(count)

    monkeypatch.setattr(Backbone, "__init__", build)
    return counts


def test_offline_trials_and_epochs_share_the_trunk_and_the_reference(project, passes):
    settings = {"algorithm.name": "dpo", "data.eval": None, "train.adam_epsilon": 1e-4}
    overrides = [f"{name}={'null' if own is None else own}" for name, own in settings.items()]
    ray_rlhf.train("offline.yaml", [*overrides, "train.steps=1", "output_dir=once"])
    once = dict(passes)
    space = {"model.num_layers_unfrozen": [1, 2], "lora.rank": [1, 2]}
    folder = ray_rlhf.sweep(grid(space, "offline.yaml", settings=settings, metric="loss"))
    assert once[0] <= passes[0] - once[0] <= 1.2 * once[0]  # rows by themselves share less
    assert passes[-1] == 2 * once[-1]

    last = trials(folder)[-1]
    uncached = ray_rlhf.train(last / "config.yaml", ["learner.cache_gb=0", "output_dir=uncached"])
    kit.assert_same_run(last, uncached, within=ROUNDING)
    small = ray_rlhf.train(last / "config.yaml", ["learner.cache_gb=2e-6", "output_dir=small"])
    kit.assert_same_run(last, small, within=ROUNDING)


def assert_the_cache_changes_nothing(*overrides, **more):
    overrides = [*overrides, "train.steps=2", "train.adam_epsilon=1e-4", "data.eval=null"]
    cached, uncached = (
        ray_rlhf.train(
            "offline.yaml", [*overrides, f"learner.cache_gb={gb}", f"output_dir=runs/{gb}"], **more
        )
        for gb in (1, 0)
    )
    kit.assert_same_run(cached, uncached, within=ROUNDING)


class Masking(ray_rlhf.OfflineAlgorithm):
    def loss(self, examples):
        masked = [replace(own.sequences[0], ids=[1, *own.sequences[0].ids[1:]]) for own in examples]
        return -self.forward(masked).logprobs


def test_a_sequence_that_an_algorithm_changes_does_not_keep_its_cached_trunk(project):
    assert_the_cache_changes_nothing(algorithm=Masking)


def test_under_longrope_a_short_response_does_not_get_a_long_ones_trunk(project):
    rope = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[2.0, 4.0, 8.0, 16.0])
    context = dict(original_max_position_embeddings=24, max_position_embeddings=96)
    model = tiny.language_model(project / "own", "phi3", rope_parameters=rope, **context)
    kit.write_lines(project / "rows.jsonl", [row | {"chosen": " the" * 30} for row in kit.ROWS])
    assert_the_cache_changes_nothing(f"model.name={model}", "algorithm.name=dpo")
