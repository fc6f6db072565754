"""`auto` and `plan` at large models' shapes, against the bytes that the meta device holds."""

import json
import re

import pytest

from ray_rlhf.cluster.placement import Node, find_placements
from ray_rlhf.cluster.sizing import fullest, still_fits
from ray_rlhf.config.base import with_values
from ray_rlhf.hardware import Hardware
from ray_rlhf.training.memory import Estimator
from tests import kit, meta

# 32 groups of 8 to a step, and 256 prompts held out. Every prompt has 1,024 tokens.
LARGE = [
    "model={name: 7B}",
    "data={train: long.jsonl, eval: long.jsonl, max_prompt_tokens: 1024}",
    "rollout={max_new_tokens: 256}",
    "train.batch_size=256",
    "eval.max_rows=256",
    "learner.zero_stage=0",
]


@pytest.fixture
def large(project):
    meta.write_model("7B")
    meta.write_prompts("long.jsonl", 256, 1024)


@pytest.mark.parametrize(("gb", "quantization"), [(24, "nf4"), (80, "none")])
def test_auto_fits_one_gpu_and_the_estimates_are_near(large, gb, quantization):
    gib = gb * 1e9 / 2**30
    plan = meta.planned("tiny.yaml", [*LARGE, f"model.quantization={quantization}"], 1, gib)
    estimated, peaks = Estimator(plan)(plan.config), meta.counted(plan)
    assert sum(peaks.values()) < gib
    for role, peak in peaks.items():
        assert estimated[role] == pytest.approx(peak, rel=0.25)


@pytest.mark.parametrize(
    ("model", "gpus", "gib", "given", "advised"),
    [
        ("7B", 1, 7, [], "rollout.workers=0"),
        ("32B", 4, 9, ["rollout.workers=4"], "model.quantization=nf4"),
        ("70B", 8, 16, ["learner={workers: 4, zero_stage: 3}", "rollout.workers=4"], "engine=vllm"),
        ("30B-A3B", 1, 7, ["lora.expert_rank=2"], "model.quantization=nf4"),
    ],
)
def test_a_run_that_takes_plans_advice_fits(project, model, gpus, gib, given, advised):
    """The models have their real widths, and a few blocks. vLLM's own memory cannot be counted."""
    meta.write_model(model, num_hidden_layers=8 if gpus == 8 else 6)
    meta.write_prompts("long.jsonl", 8, 256)
    given = [*LARGE[1:3], f"model={{name: {model}}}", "train.batch_size=32", *given]
    asked = "plan", "tiny.yaml", *given, f"--gpus={gpus}", f"--memory={gib}", "--json"
    advice = json.loads(kit.command(*asked).stdout)["advice"]
    assert advised in " ".join(advice)

    plan = meta.planned("tiny.yaml", [*given, *advice], gpus, gib)
    estimated, peaks = Estimator(plan)(plan.config), meta.counted(plan)
    placements = find_placements(plan.config, [Node("", 99, gpus)])
    assert fullest(estimated | peaks, placements)[0] < gib
    assert estimated["learner"] == pytest.approx(peaks["learner"], rel=0.25)


def test_after_a_nodes_loss_the_roles_share_a_gpu_only_if_it_holds_them(large):
    plan = meta.planned("tiny.yaml", LARGE, 2, 24)
    shared = with_values(plan.config, {"learner.gpus": 0.6, "rollout.gpus": 0.4})

    def fits(config, gib):
        return still_fits(plan, config, Hardware(True, True, 1, gib), 2, [Node("", 9, 1)])

    assert fits(shared, 80) and not fits(shared, 24) and not fits(plan.config, 80)


def test_plan_shows_what_auto_becomes_and_keeps_what_was_given(large):
    def planned(memory, *overrides):
        given = "tiny.yaml", *LARGE, *overrides, "--gpus=1", f"--memory={memory}"
        return kit.command("plan", *given).stdout

    assert "chunk_size=256" in planned(140) and "activations=keep" in planned(140)
    small = planned(24, "model.quantization=nf4", "learner.micro_batch_tokens=2000")
    assert int(re.search(r"chunk_size=(\d+)", small)[1]) < 256 and "micro_batch" not in small
    assert "of a GPU that has 24.0" in planned(24) and "add rollout.workers=0" in planned(24)
