"""float16 with dynamic loss scaling, for GPUs without bfloat16."""

import math
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

import ray_rlhf
from ray_rlhf import RunError
from ray_rlhf.commands.local_run import on_this_machine
from ray_rlhf.core import hardware, notices
from ray_rlhf.core.hardware import Hardware
from ray_rlhf.training import loss_scaling
from tests import kit, tiny

T4 = Hardware(cuda=True, native_bfloat16=False, threads=1, gpu_gb=15.0)
HALF = ["model.dtype=float16", "cluster.inline=true"]
SAMPLES = [kit.sample(kit.PROMPT_IDS[n // 2], range(10 + n, 14 + n)) for n in range(8)]
SCORES = [0.0, 1.0, 0.3, 0.2, 1.0, 0.5, 0.0, 0.9]


def learner_of(model, dtype, *overrides):
    algorithm = {"name": "grpo", "kl_coef": 0, "importance": "none"}  # no sampler drew SAMPLES
    own = f"model.dtype={dtype}", "rollout.samples_per_prompt=2", "learner.micro_batch_tokens=24"
    return kit.learner(kit.settings(model, *own, *overrides, algorithm=algorithm))


def first_step(model, dtype, factor, *overrides):
    """The metrics and Adam's first moment, with the loss multiplied by `factor`."""
    learner = learner_of(model, dtype, *overrides)
    with closing(learner.engine) as engine:
        engine.backward = lambda loss, backward=engine.backward: backward(loss * factor)
        metrics, moments = learner.learn(SAMPLES, SCORES), learner.state().get("exp_avg")
    assert {tensor.dtype for tensor in engine.parameters.values()} == {torch.float32}
    return metrics, torch.cat([tensor.flatten() for tensor in moments.values()])


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("factor", [1e-6, 1e5])
def test_tiny_and_huge_gradients_are_those_of_float32(gpt2, stage, factor):
    """Unscaled, the first would round to zero. The second overflows, and is clipped."""
    (found, moment), (expected, right) = (
        first_step(gpt2, dtype, factor, f"learner.zero_stage={stage}")
        for dtype in ("float16", "float32")
    )
    assert (found["updates/applied"], found["updates/skipped"]) == (1, 0)
    assert (found["loss_scale"] < 2**16) == (factor > 1) and "loss_scale" not in expected
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.01)
    assert (moment - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize(
    "spoil", [lambda loss: loss * math.nan, lambda loss: (loss - loss.detach()).sqrt()]
)
def test_a_nan_that_is_no_overflow_keeps_the_scale(gpt2, spoil):
    learner = learner_of(gpt2, "float16")
    with closing(learner.engine) as engine:
        engine.backward = lambda loss, backward=engine.backward: backward(spoil(loss))
        metrics = learner.learn(SAMPLES, SCORES)
    assert (metrics["updates/skipped"], metrics["loss_scale"]) == (1, 2**16)


@pytest.mark.parametrize("config", ["tiny.yaml", "offline.yaml"])
def test_resuming_is_exact_while_the_scale_moves(project, monkeypatch, config):
    monkeypatch.setattr(loss_scaling, "GROWTH_INTERVAL", 2)
    whole = ray_rlhf.train(config, [*HALF, "train.steps=5", "output_dir=whole"])
    for steps in 3, 5:
        resumed = ray_rlhf.train(config, [*HALF, f"train.steps={steps}", "output_dir=resumed"])
    kit.assert_same_run(resumed, whole)
    found, scales = (
        [line["loss_scale"] for line in kit.json_lines(run / "metrics.jsonl") if line["step"]]
        for run in (resumed, whole)
    )
    assert found == scales and len(set(scales)) > 1

    kit.command("export", whole, "exported")
    assert {one.dtype for one in load_file("exported/model.safetensors").values()} == {
        torch.float32
    }


def test_activations_that_overflow_name_the_setting(gpt2):
    for earlier_steps in 0, 1:
        learner = learner_of(gpt2, "float16")
        with closing(learner.engine):
            for _ in range(earlier_steps):
                learner.learn(SAMPLES, SCORES)
            learner.policy.branch[0].register_forward_hook(lambda _, args, out: out * 1e9)
            with pytest.raises(RunError, match=r"activations overflow.*model\.dtype=float32"):
                for _ in range(1 + 9 * earlier_steps):
                    learner.learn(SAMPLES, SCORES)
        assert any("model.dtype" in text for text in notices.take()) == bool(earlier_steps)


def test_a_reward_model_that_overflows_names_the_setting(project, monkeypatch):
    judge = tiny.classifier(project / "judge", tiny.tokenizer(), num_labels=1)
    weights = load_file(f"{judge}/model.safetensors")
    save_file({name: 300 * one for name, one in weights.items()}, f"{judge}/model.safetensors")
    monkeypatch.setattr(hardware, "probe", lambda allowed=True: T4)
    with pytest.raises(RunError, match=r"reward .* overflows.*model\.dtype=float32"):
        ray_rlhf.train("tiny.yaml", [*HALF, f"rewards.1={{type: model, name: {judge}}}"])


@pytest.mark.parametrize(
    ("machine", "trained", "used"),
    [
        (T4, "auto", "float16"),
        (T4, "float16", "float16"),
        (T4, "bfloat16", "float32"),
        (Hardware(True, True, 1), "auto", "bfloat16"),
        (Hardware(True, True, 1), "float16", "float16"),
        (Hardware(False, True, 1), "float16", "float32"),
        (Hardware(False, False, 1), "auto", "float32"),
    ],
)
def test_each_machine_uses_a_dtype_that_it_computes_natively(monkeypatch, machine, trained, used):
    monkeypatch.setattr(hardware, "probe", lambda allowed=True: machine)
    with on_this_machine(ray_rlhf.load_config("demo", [f"model.dtype={trained}"])) as config:
        assert config.model.dtype == used
